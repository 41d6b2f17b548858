//! Takes the turn from a thread that never calls the simulator, such as one that spins on a raw pointer.
//!
//! A timer signals the simulator's thread. If one kernel has run from one signal to the next, the handler suspends it,
//! with its registers in the signal's frame. It never does so inside the simulator, a panic or a library with no kernels.

use core::cell::Cell;
use core::ffi::c_int;
use core::sync::atomic::{AtomicU8, Ordering, compiler_fence};
use core::{mem, ptr};
use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use crate::libraries::{Library, is_unwinding, object_at};

/// Programs ignore it by default, and debuggers pass it on in silence.
const SIGNAL: c_int = libc::SIGURG;
/// The nanoseconds to the next signal. After a spin there are likely to be many more.
const INTERVAL: Range<i64> = 50_000..10_000_000;

const IN_SIMULATOR: u8 = 0;
const IN_KERNEL: u8 = 1;
const IN_KERNEL_SINCE_SIGNAL: u8 = 2;

thread_local! {
    static PHASE: AtomicU8 = const { AtomicU8::new(IN_SIMULATOR) };
    /// The timer and its interval, while it runs.
    static TIMER: Cell<Option<(libc::timer_t, i64)>> = const { Cell::new(None) };
}

struct Handler {
    /// The program or library that has the kernels which are no guest's.
    code: Range<usize>,
    suspend: fn(),
}

static HANDLER: OnceLock<Handler> = OnceLock::new();

/// Says whose code runs from now on.
#[inline]
pub fn set_in_kernel(is_in_kernel: bool) {
    compiler_fence(Ordering::SeqCst);
    PHASE.with(|phase| phase.store(if is_in_kernel { IN_KERNEL } else { IN_SIMULATOR }, Ordering::Relaxed));
    compiler_fence(Ordering::SeqCst);
}

/// That of the calling thread.
pub struct Timer(libc::timer_t);

impl Timer {
    /// The handler calls `suspend` on the kernel's stack.
    pub fn new(suspend: fn()) -> io::Result<Self> {
        // SAFETY: zero is valid for these structs, and the handler does nothing on a thread that has no timer.
        unsafe {
            HANDLER.get_or_init(|| {
                let mut action: libc::sigaction = mem::zeroed();
                action.sa_sigaction = handle as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_NODEFER;
                libc::sigaction(SIGNAL, &raw const action, ptr::null_mut());
                Handler { code: object_at(handle as *const () as usize), suspend }
            });
            let (mut event, mut signals, mut timer): (libc::sigevent, _, _) = mem::zeroed();
            libc::sigaddset(&raw mut signals, SIGNAL);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const signals, ptr::null_mut());
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            event.sigev_notify_thread_id = libc::gettid();
            match libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) {
                0 => Ok(Self(timer)),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    pub fn set_running(&self, is_running: bool) {
        match TIMER.get() {
            None if is_running => arm(self.0, INTERVAL.end),
            Some(_) if !is_running => {
                TIMER.set(None);
                set_timer(self.0, 0);
            }
            _ => {}
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        TIMER.set(None);
        // SAFETY: the timer is live, and the handler no longer knows it.
        unsafe { libc::timer_delete(self.0) };
    }
}

fn arm(timer: libc::timer_t, nanoseconds: i64) {
    TIMER.set(Some((timer, nanoseconds)));
    set_timer(timer, nanoseconds);
}

/// Zero stops it. It repeats, since the handler cannot always set it again.
fn set_timer(timer: libc::timer_t, nanoseconds: i64) {
    let [it_interval, it_value] = [INTERVAL.end, nanoseconds].map(|tv_nsec| libc::timespec { tv_sec: 0, tv_nsec });
    // SAFETY: the timer is live.
    unsafe { libc::timer_settime(timer, 0, &libc::itimerspec { it_interval, it_value }, ptr::null_mut()) };
}

extern "C" fn handle(_: c_int, _: *mut libc::siginfo_t, context: &libc::ucontext_t) {
    #[cfg(target_arch = "x86_64")]
    let address = context.uc_mcontext.gregs[libc::REG_RIP as usize] as usize;
    #[cfg(target_arch = "aarch64")]
    let address = context.uc_mcontext.pc as usize;
    // Elsewhere the thread may be inside `malloc`, which reading a loaded library's thread-local can call.
    let Some(handler) = HANDLER.get().filter(|it| it.code.contains(&address) || Library::at(address).is_some()) else {
        return;
    };
    let Some((timer, interval)) = TIMER.get() else { return };
    let phase = PHASE.with(|phase| phase.swap(IN_SIMULATOR, Ordering::Relaxed));
    if phase == IN_KERNEL_SINCE_SIGNAL && !is_unwinding() {
        arm(timer, INTERVAL.start);
        return (handler.suspend)();
    }
    arm(timer, INTERVAL.end.min(2 * interval));
    PHASE.with(|own| own.store(if phase == IN_SIMULATOR { phase } else { IN_KERNEL_SINCE_SIGNAL }, Ordering::Relaxed));
}
