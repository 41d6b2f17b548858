use bytemuck::Pod;
use symfuse_kernels::*;

use super::own_index;

pub const ORDERS: [Order; 5] = [Order::Relaxed, Order::Acquire, Order::Release, Order::AcqRel, Order::SeqCst];
pub const SCOPES: [Scope; 3] = [Scope::Block, Scope::Gpu, Scope::System];
/// What [`Operand::apply`] does for each number.
pub const OPERATIONS: [&str; 11] =
    ["load", "store", "cas", "missed cas", "add", "swap", "min", "max", "and", "or", "xor"];

pub trait Operand: Pod {
    const OPERATIONS: u32;

    /// Gives what the operation does, on an element that holds `first`.
    unsafe fn apply(cell: SliceMut<Self>, operation: u32, how: (Order, Scope), first: Self, value: Self) -> Self;
}

macro_rules! operands {
    ($($(#[$attribute:meta])* $($type:ty),*: $count:literal, $more:tt;)*) => {$(
        operands!(@each [$(#[$attribute])*] $count, $more, $($type),*);
    )*};
    (@each $attributes:tt $count:literal, $more:tt, $($type:ty),*) => {$(operands!(@one $attributes $count, $more, $type);)*};
    (@one [$($attribute:tt)*] $count:literal, [$($number:literal => $method:ident),*], $type:ty) => {
        $($attribute)*
        impl Operand for $type {
            const OPERATIONS: u32 = $count;

            unsafe fn apply(cell: SliceMut<Self>, operation: u32, (order, scope): (Order, Scope), first: Self, value: Self) -> Self {
                let atomic = cell.atomic(0).order(order).scope(scope);
                match operation {
                    1 => {
                        atomic.store(value);
                        first
                    }
                    2 => atomic.compare_exchange(first, value).unwrap_or(value),
                    3 => atomic.compare_exchange(value, value).err().unwrap_or(first),
                    $($number => atomic.$method(value),)*
                    _ => atomic.load(),
                }
            }
        }
    };
}

operands! {
    u32, i32, u64, i64: 11, [4 => fetch_add, 5 => swap, 6 => fetch_min, 7 => fetch_max, 8 => fetch_and, 9 => fetch_or, 10 => fetch_xor];
    f32, f64: 6, [4 => fetch_add, 5 => swap];
    f16: 5, [4 => fetch_add];
    #[cfg(not(symfuse_lacks = "bf16_atomics"))]
    bf16: 5, [4 => fetch_add];
    #[cfg(symfuse_lacks = "bf16_atomics")]
    bf16: 4, [];
}

kernel! {
    /// Each thread does one operation, in one order and scope, on an element of its own: in shared memory if `holder`
    /// is no rank. `pairs` has the element and the operand, and gets the result and the new element.
    #[instances(u32, i32, u64, i64, f32, f64, f16, bf16)]
    pub unsafe fn operate<T: Operand>(comm: DevComm, pairs: SliceMut<[T; 2]>, cells: SymPtr<T>, holder: u32) {
        let (block, own) = (Block::this(), own_index());
        let cell = match holder {
            u32::MAX => block.shared_memory().take::<T>(block.size()).part(block.thread_rank(), 1),
            rank => cells.peer_slice(&comm, rank).part(own, 1),
        };
        let ([first, value], how) = (pairs.read(own), own / T::OPERATIONS);
        cell.write(0, first);
        let how = (ORDERS[how as usize % 5], SCOPES[how as usize / 5 % 3]);
        let result = T::apply(cell, own % T::OPERATIONS, how, first, value);
        pairs.write(own, [result, cell.read(0)]);
    }

    /// Every thread counts itself four ways on rank 0: by an addition, by a compare-exchange, and through shared
    /// memory. The first of each block also does so plainly, under a lock.
    pub unsafe fn contend(comm: DevComm, counts: SymPtr<u32>) {
        let (block, counts) = (Block::this(), counts.peer_slice(&comm, 0));
        let in_block = block.shared_memory().take::<u32>(1);
        fill(block, in_block, 0, 1);
        block.sync();
        in_block.atomic(0).order(Order::Relaxed).scope(Scope::Block).fetch_add(1);
        counts.atomic(0).order(Order::Relaxed).fetch_add(1);
        let (swapped, mut seen) = (counts.atomic(1).order(Order::Relaxed), 0);
        while let Err(found) = swapped.compare_exchange(seen, seen + 1) {
            seen = found;
        }
        block.sync();
        if block.thread_rank() == 0 {
            while counts.atomic(3).swap(1) == 1 {}
            counts.write(2, counts.read(2) + in_block.read(0));
            counts.atomic(3).store(0);
        }
    }
}

/// Kernels of one instruction each, whose machine code is read.
macro_rules! ordered {
    ($($name:ident = |$atomic:ident, $order:ident, $scope:ident| $work:expr;)*) => {kernel! {$(
        #[instances((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (2, 2), (3, 0), (3, 1), (3, 2), (4, 0), (4, 1), (4, 2))]
        pub unsafe fn $name<const ORDER: usize, const SCOPE: usize>(_comm: DevComm, cell: u64) {
            let ($order, $scope) = (ORDERS[ORDER], SCOPES[SCOPE]);
            let $atomic = Atomic::new(cell as *mut u32).order($order).scope($scope);
            (cell as *mut u32).add(1).write($work);
        }
    )*}};
}

ordered! {
    ordered_load = |atomic, order, scope| atomic.load();
    ordered_store = |atomic, order, scope| { atomic.store(1); 0 };
    ordered_add = |atomic, order, scope| atomic.fetch_add(1);
    ordered_fence = |_atomic, order, scope| { fence(order, scope); 0 };
}
