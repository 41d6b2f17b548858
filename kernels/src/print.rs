//! Printing from a kernel.

use core::fmt::{self, Write};

use crate::arch::thread;

/// Prints a line to the program's standard output, with `println!`'s arguments. Each thread that comes here prints.
///
/// A line is cut off after 255 bytes. A GPU's lines appear at the next synchronise, and it keeps only the last MiB or
/// so. Formatting is slow there, and takes many registers.
///
/// ```
/// # use symfuse_kernels::*;
/// kernel! {
///     pub unsafe fn greet(comm: DevComm, scale: f32) {
///         if Block::this().thread_rank() == 0 {
///             kernel_println!("rank {} has {scale:.2}", comm.world_team().rank());
///         }
///     }
/// }
/// ```
#[macro_export]
macro_rules! kernel_println {
    ($($arguments:tt)+) => {
        $crate::__macros::print(::core::format_args!($($arguments)+))
    };
}

/// A zero follows the text.
struct Line {
    bytes: [u8; 256],
    len: usize,
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let kept = text.floor_char_boundary(self.bytes.len() - 1 - self.len);
        self.bytes.iter_mut().skip(self.len).zip(text.bytes().take(kept)).for_each(|(to, byte)| *to = byte);
        self.len += kept;
        if kept == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Formats on the stack, as a GPU has no other memory for it.
#[inline(never)]
pub fn print(arguments: fmt::Arguments<'_>) {
    let mut line = Line { bytes: [0; 256], len: 0 };
    let _ = line.write_fmt(arguments);
    // SAFETY: it is made of whole characters, and a zero follows them.
    unsafe { thread::print(core::str::from_utf8_unchecked(line.bytes.get_unchecked(..line.len))) }
}
