//! A dispatch's checks and launches.

use bytemuck::Zeroable;
use symfuse_host::{Buffer, Launches, Result, Side, require};
use symfuse_kernels::ElementType;
use symfuse_moe_kernels::SCALE_GROUP;
use symfuse_moe_kernels::deliver::Deliver;
use symfuse_moe_kernels::dispatch::Dispatch;
use symfuse_moe_kernels::slots::Slots;

use crate::arguments::Scales;
use crate::channel::{Way, launch};
use crate::checks::{require_rows, rows_in};
use crate::moe::exchange::Exchange;
use crate::{Layout, Moe, MoeCalls, Received, Routes, Tokens};

/// A [`Received`], found.
#[derive(Clone, Copy)]
struct Outputs {
    rows: Side,
    scales: Side,
    weights: Side,
    labels: Side,
    offsets: Side,
    counts: Side,
    has_weights: bool,
}

impl Received<'_> {
    fn check(&self, moe: &Moe, exchange: Exchange) -> Result<()> {
        let (own, sent) = (self.element.name(), exchange.element().name());
        moe.require_layout(self.layout)?;
        require!(own == sent, "`rows` is of {own}, and the tokens arrive as {sent}; receive into that type");
        let (takes_scales, has_scales) = (self.scales.is_some(), exchange.row_scales > 0);
        require!(takes_scales || !has_scales, "the tokens arrive with scales; receive those into `row_scales`");
        require!(
            has_scales || !takes_scales,
            "the tokens have no scales for `row_scales`; quantise them, or leave it out"
        );
        require!(
            self.weights.is_none() || exchange.has_weights != 0,
            "the routes have no weights for `row_weights`; pass some, or leave it out"
        );
        Ok(())
    }
}

impl<'a> MoeCalls<'a> {
    /// Makes either half of a dispatch, or both.
    pub(crate) fn move_tokens(
        &self,
        sent: Option<(Tokens<'a>, Routes<'a>)>,
        received: Option<Received<'a>>,
    ) -> Result<()> {
        let (moe, mut in_flight, [sends, receives]) =
            (self.moe, self.moe.in_flight(), [sent.is_some(), received.is_some()]);
        let exchange = match &sent {
            Some((tokens, routes)) => in_flight
                .require_none()
                .and_then(|()| moe.dispatch_signature(tokens, routes, received.as_ref()))
                .map_err(|error| self.refuse(error))?,
            None => in_flight
                .sent(false)
                .and_then(|sent| received.iter().try_for_each(|it| it.check(moe, sent)).map(|()| sent))?,
        };

        let quantises = matches!(sent, Some((Tokens { scales: Scales::Chosen, .. }, _)));
        let has_weights = [
            sent.as_ref().is_some_and(|(_, it)| it.weights.is_some()),
            received.as_ref().is_some_and(|it| it.weights.is_some()),
        ];
        let [tokens, scales, ids, weights] =
            sent.map_or_else(Default::default, |(Tokens { rows, scales, .. }, routes)| {
                let scales = if let Scales::Given(scales, _) = scales { scales } else { Buffer::default() };
                [rows, scales, routes.ids, routes.weights.unwrap_or_default()]
            });
        let may_be_direct = sends && receives && moe.layout() == Layout::ByRank;
        let [rows, row_scales, row_weights, labels, offsets, counts] = received
            .map_or_else(Default::default, |it| {
                [
                    it.rows,
                    it.scales.unwrap_or_default(),
                    it.weights.unwrap_or_default(),
                    it.labels,
                    it.offsets,
                    it.counts,
                ]
            })
            .map(
                |buffer: Buffer<'_>| {
                    if may_be_direct && !buffer.is_empty() { buffer.stored_by_peers() } else { buffer }
                },
            );

        let buffers = [tokens, scales, ids, weights, rows, row_scales, row_weights, labels, offsets, counts];
        let call = moe.channel.executor.call(exchange, buffers).on(self.stream);
        (if sends { call } else { call.alone() }).run(
            |launches, [inputs @ .., rows, scales, weights, labels, offsets, counts]| {
                let outputs = Outputs { rows, scales, weights, labels, offsets, counts, has_weights: has_weights[1] };
                let deliver = receives.then(|| moe.delivery(exchange, outputs)).transpose()?;
                let is_direct =
                    may_be_direct && rows.len > 0 && [rows, scales, weights, labels].iter().all(|side| !side.is_staged);
                let way = match is_direct {
                    true => Way::Direct(u64::from(exchange.capacity) * moe.inbox.slot_bytes),
                    false if sends && receives => Way::Whole,
                    false => Way::Split,
                };
                // SAFETY: the buffers have the lengths that the parameters say, and the ranks agree on the way.
                unsafe {
                    if sends {
                        let to = if is_direct { outputs.as_slots(exchange) } else { moe.inbox_slots(exchange) };
                        let dispatch = moe.sending(exchange, inputs, has_weights[0], quantises, way, to)?;
                        let copy = moe.kernels.dispatch.of([dispatch.rows, to.rows.local() as u64], to.row_bytes);
                        let function = if quantises { &moe.kernels.quantise } else { copy };
                        launch(launches, function, moe.channel.grid(way), (dispatch,))?;
                    } else {
                        moe.await_peers(launches)?;
                    }
                    let deliver = deliver.filter(|_| !is_direct);
                    deliver.map_or(Ok(()), |it| launch(launches, &moe.kernels.deliver, moe.channel.local_grid(), (it,)))
                }
            },
        )?;
        in_flight.note(exchange, receives);
        Ok(())
    }
}

impl Outputs {
    fn as_slots(self, exchange: Exchange) -> Slots {
        Slots {
            rows: self.rows.place.sym_ptr(),
            scales: self.scales.place.sym_ptr(),
            ids: self.labels.place.sym_ptr(),
            weights: self.weights.place.sym_ptr(),
            capacity: exchange.capacity,
            row_bytes: exchange.row_bytes(),
            row_scales: exchange.row_scales,
            has_weights: exchange.has_weights.into(),
            ..Zeroable::zeroed()
        }
    }
}

impl Moe {
    fn dispatch_signature(
        &self,
        tokens: &Tokens<'_>,
        routes: &Routes<'_>,
        received: Option<&Received<'_>>,
    ) -> Result<Exchange> {
        let (groups, own) = (|width: usize| width.div_ceil(SCALE_GROUP as usize), self.element());
        let mut exchange = match tokens.scales {
            Scales::None => self.exchange(tokens.element, tokens.width, |_| 0)?,
            Scales::Given(_, count) => {
                self.exchange(tokens.element, tokens.width, |width| count.unwrap_or(groups(width)))?
            }
            Scales::Chosen => {
                let (found, wanted) = (tokens.element.name(), own.name());
                require!(
                    found == wanted,
                    "`tokens` is of {found}, and it was set up to quantise {wanted}; use one type"
                );
                self.exchange(ElementType::E4m3, tokens.width, groups)?
            }
        };
        exchange.is_split = received.is_none().into();
        exchange.has_weights = (routes.weights.is_some() && received.is_none_or(|it| it.weights.is_some())).into();
        if let Some(received) = received {
            received.check(self, exchange)?;
            if self.layout() == Layout::ByRank {
                exchange.capacity = self.capacity("rows", received.rows.len() as u64, exchange.width)?;
            }
        }
        Ok(exchange)
    }

    fn inbox_slots(&self, exchange: Exchange) -> Slots {
        let (Self { channel, inbox, .. }, row_bytes) = (self, exchange.row_bytes());
        Slots {
            rows: channel.in_bank(inbox.rows),
            scales: channel.in_bank(inbox.scales(row_bytes.into())),
            ids: channel.in_bank(inbox.ids),
            weights: channel.in_bank(inbox.weights),
            places: channel.in_bank(inbox.places),
            counts: channel.in_bank(inbox.counts),
            tokens: channel.in_bank(0),
            capacity: self.shape().max_tokens as u32,
            row_bytes,
            row_scales: exchange.row_scales,
            has_weights: exchange.has_weights.into(),
        }
    }

    fn sending(
        &self,
        exchange: Exchange,
        [tokens, scales, ids, weights]: [Side; 4],
        has_weights: bool,
        quantises: bool,
        way: Way,
        to: Slots,
    ) -> Result<Dispatch> {
        let has_capacity = way != Way::Split && self.layout() == Layout::ByRank;
        let routes = self.routes([ids, weights], has_weights, has_capacity.then_some(exchange.capacity))?;
        require_rows(tokens, routes.tokens.into(), exchange.width, "tokens in `ids`")?;
        require_rows(scales, routes.tokens.into(), if quantises { 0 } else { exchange.row_scales }, "tokens")?;
        let (link, scales) = (self.channel.link(way), scales.place.slice(scales.len).into());
        Ok(Dispatch { link, rows: tokens.place.local(), scales, routes, to })
    }

    fn delivery(&self, exchange: Exchange, outputs: Outputs) -> Result<Deliver> {
        let (Outputs { rows, scales, weights, labels, offsets, counts, has_weights }, top_k) =
            (outputs, self.experts().top_k);
        let count = rows_in(rows.name, rows.len, exchange.width.into(), "a row")?;
        let (capacity, labels_per_row) = match self.layout() {
            Layout::ByRank => (self.capacity(rows.name, rows.len, exchange.width)?, top_k),
            Layout::ByExpert => {
                require_rows(counts, self.local_experts().len() as u64, 1, "local experts")?;
                self.require_offsets(offsets)?;
                (count.min(i32::MAX as u64) as u32, 1)
            }
        };
        require_rows(labels, count, labels_per_row, "rows")?;
        require_rows(weights, count, if has_weights { labels_per_row } else { 0 }, "rows")?;
        require_rows(scales, count, exchange.row_scales, "rows")?;
        Ok(Deliver {
            link: self.channel.link(Way::Whole),
            from: self.inbox_slots(exchange),
            rows: rows.place.local(),
            scales: scales.place.slice(scales.len),
            weights: weights.place.slice(weights.len),
            labels: labels.place.slice(labels.len),
            counts: counts.place.slice(counts.len),
            offsets: offsets.place.slice(offsets.len),
            capacity,
            alignment: self.options.alignment as u32,
            top_k,
            reserved: 0,
        })
    }

    pub(crate) fn require_offsets(&self, offsets: Side) -> Result<()> {
        let (len, experts) = (offsets.len, self.local_experts().len() as u64);
        require!(
            len == experts + 1,
            "`offsets` has {len} elements; it must have one for each of {experts} local experts, and one more"
        );
        Ok(())
    }

    /// # Safety
    ///
    /// It is the second half of the call that was sent last.
    pub(crate) unsafe fn await_peers(&self, launches: Launches<'_>) -> Result<()> {
        // SAFETY: the same contract.
        unsafe {
            launch(launches, &self.kernels.await_peers, self.channel.grid(Way::Whole), (self.channel.link(Way::Whole),))
        }
    }
}
