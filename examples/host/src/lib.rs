//! What the examples share.

use symfuse::{Options, Result, World};

/// Eight ranks: simulated, or with `--gpu` on the first GPU. Call it first in `main`.
pub fn world() -> Result<World> {
    if !std::env::args().any(|argument| argument == "--gpu") {
        return World::cpu(8, &Options::new());
    }
    // SAFETY: no other thread has started.
    unsafe { symfuse::prepare_shared_gpu(8) }?;
    World::gpu(&[0; 8], &Options::new())
}
