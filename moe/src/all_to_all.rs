//! An all-to-all whose counts are in device memory.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use symfuse_host::{Communicator, Error, Function, Input, Output, Plain, Result, Signature, Stream, require};
use symfuse_kernels::SliceMut;
use symfuse_moe_kernels::all_to_all::{Parts, symfuse_moe_receive_parts, symfuse_moe_send_parts};
use symfuse_moe_kernels::routes::Integers;

use crate::channel::{Channel, Way, launch};
use crate::checks::{require_rows, rows_in};
use crate::grid::{GridOptions, Sizing};
use crate::{Integer, PTX};

const LINE_BYTES: u64 = 128;
const MAX_BYTES: usize = 1 << 40;

/// The settings of an [`AllToAll`]. All ranks pass the same.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AllToAllOptions {
    max_bytes: usize,
    grid: GridOptions,
}

impl AllToAllOptions {
    /// `max_bytes` is the most that one rank sends to one rank in a call.
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, grid: GridOptions::default() }
    }

    /// Launches no more than this many blocks, and so leaves multiprocessors to other work.
    pub fn max_blocks(self, blocks: u32) -> Self {
        Self { grid: GridOptions { max_blocks: Some(blocks), ..self.grid }, ..self }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct RowBytes(u64);

impl Signature for RowBytes {
    const NAME: &'static str = "all_to_all_v";

    fn describe(&self, _: &str) -> String {
        format!("{}(rows of {} bytes)", Self::NAME, self.0)
    }

    fn difference(&self, _: &Self) -> &'static str {
        "rows' length"
    }
}

/// One rank's all-to-all for parts of any lengths, which the host never learns. Its calls can be
/// [captured](Communicator::capture).
#[doc(alias = "alltoallv")]
pub struct AllToAll {
    channel: Channel,
    max_bytes: u64,
    send: Function<(Parts, u64, u64, Integers, u64)>,
    receive: Function<(Parts, u64, u64, SliceMut<i32>)>,
}

/// The counts have whole lines, and so has each slot after them.
fn in_lines(bytes: u64) -> u64 {
    bytes.next_multiple_of(LINE_BYTES)
}

impl AllToAll {
    /// Allocates an inbox of twice `max_bytes` for each rank. A [set-up call](symfuse_host#set-up-calls).
    ///
    /// # Errors
    ///
    /// If the ranks are in several nodes or have no device API, or their options are out of range or differ.
    pub fn new(comm: &Communicator, &AllToAllOptions { max_bytes, grid }: &AllToAllOptions) -> Result<Self> {
        let (set_up, ranks) = (comm.begin_set_up("AllToAll::new")?, u64::from(comm.size()));
        let checked = || {
            require!(
                (1..=MAX_BYTES).contains(&max_bytes),
                "`max_bytes` is {max_bytes}; it must be from 1 to {MAX_BYTES}"
            );
            Ok(max_bytes as u64)
        };
        let max_bytes = set_up.agree("`max_bytes`", checked())?;
        let slots = ranks * in_lines(max_bytes);
        let channel = Channel::new(
            comm,
            set_up,
            in_lines(4 * ranks) + slots,
            slots,
            Sizing::new(comm.properties(), set_up, grid, false)?,
        )?;
        let (send, receive) = (channel.load(comm, symfuse_moe_send_parts)?, comm.load(symfuse_moe_receive_parts, PTX)?);
        Ok(Self { channel, max_bytes, send, receive })
    }

    /// Sends rank `i` the next `send_counts[i]` rows of `send`, each of `width` elements. `recv` gets the rows that were sent
    /// to this rank, one rank's after another's, and `recv_counts[i]` how many came from rank `i`. Either buffer may be
    /// longer than its rows, and the rest of `recv` keeps its contents.
    ///
    /// # Errors
    ///
    /// As for a [`Moe`](crate::Moe#errors). If a count is negative or too large for `max_bytes` or a buffer, the rank fails,
    /// `recv` is not written, and every one of `recv_counts` is -1.
    pub fn run<'a, T: Plain, I: Integer>(
        &'a self,
        send: impl Into<Input<'a, T>>,
        send_counts: impl Into<Input<'a, I>>,
        recv: impl Into<Output<'a, T>>,
        recv_counts: impl Into<Output<'a, i32>>,
        width: usize,
    ) -> Result<()> {
        self.run_on(None, send, send_counts, recv, recv_counts, width)
    }

    /// The same on `stream`. `None` is the communicator's.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn run_on<'a, T: Plain, I: Integer>(
        &'a self,
        stream: Option<Stream<'a>>,
        send: impl Into<Input<'a, T>>,
        send_counts: impl Into<Input<'a, I>>,
        recv: impl Into<Output<'a, T>>,
        recv_counts: impl Into<Output<'a, i32>>,
        width: usize,
    ) -> Result<()> {
        let (channel, row_bytes) = (&self.channel, width.saturating_mul(size_of::<T>()) as u64);
        let (send, send_counts) = (send.into().named("send"), send_counts.into().named("send_counts"));
        let buffers = [send, send_counts, recv.into().named("recv").spared(), recv_counts.into().named("recv_counts")];
        channel.executor.call(RowBytes(row_bytes), buffers).on(stream).run(
            |launches, [send, send_counts, recv, recv_counts]| {
                let max_bytes = self.max_bytes;
                require!(
                    (1..=max_bytes).contains(&row_bytes),
                    "a row has {row_bytes} bytes; it must have from 1 to {max_bytes}, which is `max_bytes`"
                );
                let [sent, room] = [send, recv].map(|side| rows_in(side.name, side.len, width as u64, "a row"));
                let (sent, room) = (sent?, room?);
                [send_counts, recv_counts]
                    .into_iter()
                    .try_for_each(|side| require_rows(side, channel.ranks.into(), 1, "ranks"))?;

                let (link, slots) = (channel.link(Way::Whole), channel.in_bank(in_lines(4 * u64::from(channel.ranks))));
                let inbox =
                    Parts { link, counts: channel.in_bank(0), slots, slot_bytes: in_lines(max_bytes), row_bytes };
                let counts = Integers {
                    address: send_counts.place.local(),
                    len: channel.ranks,
                    item_bytes: size_of::<I>() as u32,
                };
                let limit = (max_bytes / row_bytes).min(i32::MAX as u64);
                // SAFETY: the buffers have these lengths, and the kernels check the counts against them.
                unsafe {
                    launch(
                        launches,
                        &self.send,
                        channel.grid(Way::Whole),
                        (inbox, send.place.local(), sent, counts, limit),
                    )?;
                    let counts = recv_counts.place.slice(recv_counts.len);
                    launch(launches, &self.receive, channel.local_grid(), (inbox, recv.place.local(), room, counts))
                }
            },
        )
    }

    /// Takes the place of a call that your own checks have refused, as [`MoeCalls::refuse`](crate::MoeCalls::refuse) does.
    pub fn refuse(&self, stream: Option<Stream<'_>>, error: Error) -> Error {
        self.channel.executor.refuse(stream);
        error
    }

    /// The GPU memory that it holds on this rank, besides NCCL's.
    pub fn scratch_bytes(&self) -> usize {
        self.channel.bytes()
    }
}

impl fmt::Debug for AllToAll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AllToAll")
            .field("rank", &self.channel.rank)
            .field("max_bytes", &self.max_bytes)
            .finish_non_exhaustive()
    }
}
