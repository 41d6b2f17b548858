//! What a rank sets up beside its collectives. Python knows each by a number.

use std::sync::{Arc, Mutex};

use symfuse_host::{Error, Result, Stream};
use symfuse_moe::{AllToAll, Moe};

use crate::calls::kernel::Kernel;
use crate::lock::lock;

#[derive(Clone)]
pub enum Part {
    Kernel(Arc<Kernel>),
    Moe(Arc<Moe>),
    AllToAll(Arc<AllToAll>),
}

impl Part {
    /// Takes the place of one of its calls, whose peers wait in an executor of its own.
    pub fn refuse(&self, stream: Option<Stream<'_>>) {
        let cause = Error::InvalidArgument(String::new());
        match self {
            Self::Kernel(kernel) => kernel.executor.refuse(stream),
            Self::Moe(moe) => drop(moe.on_stream(stream).refuse(cause)),
            Self::AllToAll(all_to_all) => drop(all_to_all.refuse(stream, cause)),
        }
    }
}

/// Releasing one waits for the GPU, and a graph may still launch it, so they last until the close.
#[derive(Default)]
pub struct Parts(Mutex<Vec<Part>>);

impl Parts {
    pub fn add(&self, part: Part) -> usize {
        let mut parts = lock(&self.0);
        parts.push(part);
        parts.len() - 1
    }

    pub fn get(&self, number: usize) -> Option<Part> {
        lock(&self.0).get(number).cloned()
    }
}

pub fn missing<T>(kind: &str, number: usize) -> Result<T> {
    Err(Error::InvalidArgument(format!("this rank has no {kind} {number}; call the object that it has set up")))
}
