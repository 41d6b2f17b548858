//! What is made from a rank and has a handle of its own.
//!
//! The rank owns it, so it ends before the program's NCCL communicator does, whichever handle is destroyed first.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Those of one rank.
#[derive(Default)]
pub struct Parts(Mutex<Vec<Arc<dyn Send + Sync>>>);

impl Parts {
    pub fn adopt<T: Send + Sync + 'static>(self: &Arc<Self>, value: T) -> Part<T> {
        let value = Arc::new(value);
        let part = Part { value: Arc::downgrade(&value), owner: Arc::downgrade(self) };
        self.lock().push(value);
        part
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<dyn Send + Sync>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Part<T> {
    value: Weak<T>,
    owner: Weak<Parts>,
}

impl<T> Part<T> {
    /// `None` once its rank is destroyed.
    pub fn get(&self) -> Option<Arc<T>> {
        self.value.upgrade()
    }
}

impl<T> Drop for Part<T> {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.upgrade() {
            owner.lock().retain(|part| !ptr::addr_eq(Arc::as_ptr(part), self.value.as_ptr()));
        }
    }
}
