//! Checks of the structs that C passes.

use symfuse_host::{Result, require};

use crate::status::check_pointer;

/// Reads a struct that has had one size so far. `initializer` is the middle of its macro's name.
///
/// # Safety
///
/// `fields` is null, or points to as many bytes as its first field says. Any bits are a `T`.
pub unsafe fn read_sized<T>(name: &str, fields: *const T, initializer: &str) -> Result<T> {
    check_pointer(name, fields)?;
    // SAFETY: the same contract.
    let (size, own) = (unsafe { fields.cast::<usize>().read() }, size_of::<T>());
    require!(
        size == own,
        "`{name}->size` is {size}, not {own}; start from SYMFUSE_{initializer}_INITIALIZER, of a header no newer than the \
         library"
    );
    // SAFETY: the same contract.
    Ok(unsafe { fields.read() })
}

pub fn flag(name: &str, value: u32) -> Result<bool> {
    require!(value <= 1, "`{name}` is {value}; it must be 0 or 1");
    Ok(value == 1)
}

pub fn check_reserved(value: u32) -> Result<()> {
    require!(value == 0, "`options->reserved` is {value}; it must be 0");
    Ok(())
}

/// A field's value, unless it is zero for the default.
pub fn given<T: Default + PartialEq>(value: T) -> impl Iterator<Item = T> {
    (value != T::default()).then_some(value).into_iter()
}
