//! What every layer uses: errors, settings, waits and a rank's health.

pub(crate) mod error;
pub(crate) mod grid;
pub(crate) mod health;
pub(crate) mod options;
pub(crate) mod properties;
pub(crate) mod signature;
pub(crate) mod threads;
pub(crate) mod version;
pub(crate) mod wait;
pub(crate) mod watchdog;
