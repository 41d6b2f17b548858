//! The host's handle.

use core::panic::Location;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use crate::machine::{Buffer, Job, Machine, Presence};
use crate::run::{Command, HostAccess, Scheduler};

/// The way to a [`Machine`]. Its thread ends when the last clone is gone and the streams are empty.
#[derive(Clone)]
pub struct Simulator(Sender<Command>);

impl Simulator {
    /// Starts its thread.
    ///
    /// # Errors
    ///
    /// If the system refuses one.
    pub fn start(machine: Machine) -> io::Result<Self> {
        let (sender, commands) = mpsc::channel();
        thread::Builder::new().name("symfuse simulator".to_owned()).spawn(|| Scheduler::serve(machine, commands))?;
        Ok(Self(sender))
    }

    /// The thread outlives every sender.
    fn send(&self, command: Command) {
        let _ = self.0.send(command);
    }

    /// The answer is that the channel closes.
    fn ask(&self, command: impl FnOnce(Sender<()>) -> Command) {
        let (answer, answered) = mpsc::channel();
        self.send(command(answer));
        let _ = answered.recv();
    }

    /// Lets kernels use `buffer`, which keeps a [`GAP`](crate::GAP) from every other.
    ///
    /// # Safety
    ///
    /// It is live until it is [unmapped](Self::unmap) and the kernels that may use it have ended.
    pub unsafe fn map(&self, buffer: Buffer) {
        self.send(Command::Map(buffer));
    }

    /// Forgets the buffer whose offsets begin at `start`.
    pub fn unmap(&self, start: u64) {
        self.send(Command::Unmap(start));
    }

    /// Queues `jobs`, and holds `lease` until they have ended.
    pub fn enqueue(&self, rank: u32, jobs: Arc<[Job]>, lease: Arc<dyn Send + Sync>) {
        self.send(Command::Enqueue { rank, jobs, lease });
    }

    /// Waits for a stream.
    pub fn synchronize(&self, rank: u32, stream: u32) {
        self.ask(|answer| Command::Synchronize { rank, stream, answer });
    }

    /// Says on which streams, besides the first, the rank's host could launch.
    pub fn set_side_streams(&self, rank: u32, streams: Vec<u32>) {
        self.send(Command::SideStreams(rank, streams));
    }

    /// Checks a copy that the host is about to make. A race fails all ranks before this returns.
    pub fn admit(&self, rank: u32, address: u64, bytes: u64, is_write: bool, site: &'static Location<'static>) {
        self.ask(|answer| Command::Admit(HostAccess { rank, address, bytes, is_write, site }, answer));
    }

    /// Begins or ends a time in which each rank's host is a thread of its own. Otherwise they count as one, since
    /// the simulator cannot see how the program orders its threads.
    pub fn part_hosts(&self, are_apart: bool) {
        self.send(Command::PartHosts(are_apart));
    }

    /// Puts all that the hosts have done and waited for before all that they do next. They are all [running](Presence::Running) then.
    pub fn join_hosts(&self) {
        self.send(Command::JoinHosts);
    }

    /// Says what a rank's host is doing from now on.
    pub fn set_presence(&self, rank: u32, presence: Presence) {
        self.send(Command::Presence(rank, presence));
    }
}
