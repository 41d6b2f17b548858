//! Kernels of raw accesses. Each is right, or makes the mistake that it is told to. A comment names each line.

#![no_std]
#![allow(unsafe_op_in_unsafe_fn, reason = "the mistakes are the point")]

use core::sync::atomic::{self, AtomicU32, Ordering};

use device::*;

kernel! {
    /// Writes its own word, and reads the peer's: by itself, or among eight in one copy.
    pub unsafe fn swap(comm: DevComm, data: SymPtr<u32>, syncs: u32, copies: u32) -> Result<(), Timeout> {
        let mut barrier = LsaBarrier::open(Block::this(), &comm, 0);
        let peer = data.peer(&comm, 1 - comm.lsa_team().rank());
        *data.local() = 7; // writes
        if syncs == 1 {
            barrier.sync()?;
        }
        if copies == 1 {
            peer.copy_to_nonoverlapping(data.add(16).local(), 8); // reads
        } else {
            *data.add(16).local() = *peer; // reads
        }
        barrier.sync()
    }

    /// Reverses the threads' numbers through shared memory.
    #[instances(u8, u32)]
    pub unsafe fn reverse<T: From<u8>>(_comm: DevComm, data: SymPtr<u32>, syncs: u32, _unused: u32) {
        let (block, own) = (Block::this(), Block::this().thread_rank() as usize);
        let tile = block.shared::<T>();
        tile.add(own).write(T::from(own as u8)); // writes
        if syncs == 1 {
            block.sync();
        }
        data.local().cast::<T>().add(own).write(tile.add(block.size() as usize - 1 - own).read()); // reads
    }

    /// Writes at `index`, which is added to the raw pointer or before that is made.
    pub unsafe fn poke(_comm: DevComm, data: SymPtr<u32>, index: u32, is_raw: u32) {
        let place = if is_raw == 1 { data.local().wrapping_add(index as usize) } else { data.add(index.into()).local() };
        *place = 7; // writes
    }

    /// Each block counts itself under a lock, of `core`'s or of symfuse's, which may lack its order.
    pub unsafe fn count(_comm: DevComm, data: SymPtr<u32>, orders: u32, is_cores: u32) {
        let (order, lock) = (if orders == 1 { Order::AcqRel } else { Order::Relaxed }, data.add(1).local());
        let try_lock = || match (is_cores, orders) {
            (1, 1) => AtomicU32::from_ptr(lock).compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed),
            (1, _) => AtomicU32::from_ptr(lock).compare_exchange(0, 1, Ordering::Relaxed, Ordering::Relaxed),
            _ => Atomic::new(lock).order(order).compare_exchange(0, 1),
        };
        while try_lock().is_err() {}
        *data.local() += 1; // counts
        Atomic::new(lock).store(0);
    }

    /// The last block passes the first a word, behind a volatile flag with fences or a flag of `core`'s.
    pub unsafe fn pass(_comm: DevComm, data: SymPtr<u32>, orders: u32, is_volatile: u32) {
        let (word, flag) = (data.local(), data.add(1).local());
        let fence = || (orders == 1).then(|| atomic::fence(Ordering::AcqRel));
        if Block::this().index() > 0 {
            *word = 7; // writes
            match (is_volatile, orders) {
                (1, _) => _ = (fence(), flag.write_volatile(1)),
                (_, 1) => AtomicU32::from_ptr(flag).store(1, Ordering::Release),
                _ => AtomicU32::from_ptr(flag).store(1, Ordering::Relaxed),
            }
            return;
        }
        if is_volatile == 1 {
            while flag.read_volatile() == 0 {}
            fence();
        } else {
            while AtomicU32::from_ptr(flag).load(Ordering::Acquire) == 0 {}
        }
        *word.add(16) = *word; // reads
    }

    /// Waits for a flag that nobody sets, and meanwhile writes one value again and again.
    pub unsafe fn idle(_comm: DevComm, data: SymPtr<u32>, value: u32, _unused: u32) {
        while Atomic::new(data.local()).load() == 0 {
            *data.add(1).local() = value;
        }
    }
}
