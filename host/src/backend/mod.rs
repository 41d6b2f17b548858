//! The two back ends, and the one [boundary](rank::Device) behind which they sit.

pub(crate) mod cpu;
pub(crate) mod gpu;
pub(crate) mod messages;
pub(crate) mod rank;
pub(crate) mod rendezvous;
pub(crate) mod set_up;
pub(crate) mod stream;
