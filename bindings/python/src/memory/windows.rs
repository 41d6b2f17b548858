//! The memory of symmetric tensors.
//!
//! Python drops a tensor at any time, and at different times on different ranks. Releasing a window waits for the whole
//! GPU, would end a capture, and must happen alike on all ranks. So the next allocation does that.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use symfuse_host::{Communicator, Result, SymBuffer};

use crate::lock::lock;

type Shared = Arc<SymBuffer<u8>>;

/// Those whose tensors have outlived their communicator.
static ORPHANS: Mutex<Vec<Shared>> = Mutex::new(Vec::new());

/// What a tensor holds, to keep its memory.
#[pyclass(frozen, module = "symfuse._native")]
pub struct Window(pub Shared);

#[pymethods]
impl Window {
    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }
}

fn is_unused(window: &Shared) -> bool {
    Arc::strong_count(window) == 1
}

/// One rank's, in the same order on all.
#[derive(Default)]
pub struct Windows(Mutex<Vec<Shared>>);

impl Windows {
    /// A set-up call.
    pub fn alloc(&self, comm: &Communicator, bytes: usize) -> Result<Window> {
        let (set_up, mut windows) = (comm.begin_set_up("empty")?, lock(&self.0));
        let mut is_unused_on_all = Vec::new();
        for run in windows.chunks(u64::BITS as usize) {
            let own = run.iter().rfold(0, |mask, window| mask << 1 | u64::from(is_unused(window)));
            let all = set_up.gather(Ok(own))?.into_iter().fold(own, |all, mask| all & mask);
            is_unused_on_all.extend((0..run.len()).map(|bit| all >> bit & 1 == 1));
        }
        let mut verdicts = is_unused_on_all.into_iter();
        windows
            .extract_if(.., |_| verdicts.next() == Some(true))
            .try_for_each(|window| comm.remove_window(window.address()))?;

        let window = Arc::new(comm.alloc(bytes)?);
        set_up.all_succeed(comm.add_buffer(&window))?;
        windows.push(window.clone());
        Ok(Window(window))
    }

    pub fn hold(&self, addresses: &Range<u64>) -> bool {
        let holds = |window: &Shared| {
            window.address() <= addresses.start && addresses.end <= window.address() + window.len() as u64
        };
        lock(&self.0).iter().any(holds)
    }

    /// Leaves a closing GPU rank's windows that are still in use to a later one's close, and releases earlier ones'.
    pub fn bequeath(&self) {
        let unused = {
            let mut orphans = lock(&ORPHANS);
            orphans.append(&mut lock(&self.0));
            Vec::from_iter(orphans.extract_if(.., |window| is_unused(window)))
        };
        drop(unused);
    }
}
