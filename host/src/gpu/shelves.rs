//! What has been loaded on each GPU.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;

use crate::sync::lock;
use crate::{Error, Result};

/// Each GPU has a lock of its own. A load waits for its GPU's kernels, and those may wait for a
/// rank on another GPU that has yet to load.
pub(super) struct Shelves<K, V>(HashMap<usize, Mutex<HashMap<K, V>>>);

impl<K, V> Default for Shelves<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, V: Clone> Shelves<K, V> {
    pub fn new(gpus: impl Iterator<Item = usize>) -> Self {
        Self(gpus.map(|gpu| (gpu, Mutex::default())).collect())
    }

    pub fn has(&self, gpu: usize, key: &K) -> bool {
        lock(&self.0[&gpu]).contains_key(key)
    }

    /// `load` gives the value of `key`, and any others that come with it.
    pub fn get_or_load(&self, gpu: usize, key: &K, load: impl FnOnce() -> Result<Vec<(K, V)>>) -> Result<V> {
        let mut shelf = lock(&self.0[&gpu]);
        if !shelf.contains_key(key) {
            shelf.extend(load()?);
        }
        shelf.get(key).cloned().ok_or_else(|| Error::Unsupported("a kernel was not loaded".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;

    /// The stand-in for GPU 0's driver call waits as the real one does: for a kernel that waits for GPU 1's launch.
    #[test]
    fn a_load_that_waits_holds_up_no_other_gpu() {
        let shelves = &Shelves::new(0..2);
        let ((is_loading, has_begun), (launch, kernel)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(move || {
                has_begun.recv().unwrap();
                shelves.get_or_load(1, &"sum", || Ok(vec![("sum", true)])).map(|_| launch.send(()))
            });
            let load = || {
                is_loading.send(()).unwrap();
                Ok(vec![("max", kernel.recv_timeout(Duration::from_secs(30)).is_ok())])
            };
            assert!(shelves.get_or_load(0, &"max", load).unwrap(), "GPU 1 could not load meanwhile");
        });
        assert!(shelves.has(1, &"sum") && !shelves.has(0, &"sum"));
    }
}
