//! A combine's checks and launches.

use symfuse_host::{Buffer, Output, Plain, Result, Side, require};
use symfuse_kernels::{Element, ElementType};
use symfuse_moe_kernels::combine::Combine;
use symfuse_moe_kernels::give_back::Return;
use symfuse_moe_kernels::slots;

use crate::channel::{Way, launch};
use crate::checks::{require_rows, rows_in};
use crate::moe::exchange::Exchange;
use crate::{Layout, Moe, MoeCalls, Results, Routes};

/// What the receiving half is given.
pub struct Sums<'a> {
    routes: Routes<'a>,
    output: Buffer<'a>,
    element: ElementType,
}

impl<'a> Sums<'a> {
    pub fn new<T: Element + Plain>(routes: Routes<'a>, output: Output<'a, T>) -> Self {
        Self { routes, output: output.named("output"), element: T::TYPE }
    }

    fn check(&self, moe: &Moe, exchange: Exchange) -> Result<()> {
        let (own, sent) = (self.element.name(), exchange.element().name());
        require!(own == sent, "`output` is of {own}, and the results are of {sent}; use one type");
        require!(
            self.routes.weights.is_none() || moe.layout() == Layout::ByExpert,
            "by rank a result is of several experts, which apply the `row_weights` themselves; leave `weights` out of the combine"
        );
        Ok(())
    }
}

impl<'a> MoeCalls<'a> {
    /// Makes either half of a combine, or both.
    pub(crate) fn move_results(&self, results: Option<Results<'a>>, sums: Option<Sums<'a>>) -> Result<()> {
        let (moe, mut in_flight, [sends, receives]) =
            (self.moe, self.moe.in_flight(), [results.is_some(), sums.is_some()]);
        let exchange = match &results {
            Some(results) => in_flight
                .require_none()
                .and_then(|()| moe.combine_signature(results, sums.as_ref()))
                .map_err(|error| self.refuse(error))?,
            None => in_flight
                .sent(true)
                .and_then(|sent| sums.iter().try_for_each(|it| it.check(moe, sent)).map(|()| sent))?,
        };

        let may_be_direct = sends && receives && moe.layout() == Layout::ByRank;
        let has_weights = sums.as_ref().is_some_and(|sums| sums.routes.weights.is_some());
        let [rows, labels, offsets] = results.map_or_else(Default::default, |it| [it.rows, it.labels, it.offsets]);
        let [ids, weights, output] =
            sums.map_or_else(Default::default, |it| [it.routes.ids, it.routes.weights.unwrap_or_default(), it.output]);
        let rows = if may_be_direct { rows.loaded_by_peers() } else { rows };

        let call = moe.channel.executor.call(exchange, [rows, labels, offsets, ids, weights, output]).on(self.stream);
        (if sends { call } else { call.alone() }).run(|launches, [rows, labels, offsets, ids, weights, output]| {
            let is_direct = may_be_direct && rows.len > 0 && !rows.is_staged;
            let way = match is_direct {
                true => Way::Direct(u64::from(exchange.capacity) * moe.inbox.slot_bytes),
                false if sends && receives => Way::Whole,
                false => Way::Split,
            };
            let give_back = sends.then(|| moe.returning(exchange, [rows, labels, offsets], way)).transpose()?;
            let routes =
                moe.routes([ids, weights], has_weights, (moe.layout() == Layout::ByRank).then_some(exchange.capacity))?;
            require_rows(output, routes.tokens.into(), exchange.width, "tokens in `ids`")?;
            let in_window = slots::Results {
                rows: rows.place.sym_ptr(),
                capacity: exchange.capacity,
                row_bytes: exchange.row_bytes(),
            };
            let from = if is_direct { in_window } else { moe.inbox_results(exchange) };
            let sum = Combine { link: moe.channel.link(way), from, routes, output: output.place.local() };
            let grid = if is_direct { moe.channel.grid(way) } else { moe.channel.local_grid() };
            let function =
                moe.kernels.combine(exchange.element(), &sum, grid, moe.options.has_many_copies(moe.channel.ranks))?;
            // SAFETY: the buffers have the lengths that the parameters say, and the ranks agree on the way.
            unsafe {
                match give_back {
                    _ if is_direct => {}
                    Some(give_back) => launch(launches, &moe.kernels.give_back, moe.channel.grid(way), (give_back,))?,
                    None => moe.await_peers(launches)?,
                }
                if receives { launch(launches, function, grid, (sum,)) } else { Ok(()) }
            }
        })?;
        in_flight.note(exchange, receives);
        Ok(())
    }
}

impl Moe {
    fn combine_signature(&self, results: &Results<'_>, sums: Option<&Sums<'_>>) -> Result<Exchange> {
        let (found, own) = (results.element, self.element());
        self.require_layout(results.layout)?;
        require!(
            found == own || found == ElementType::F32,
            "`results` is of {}, and it was set up for {}; use one type",
            found.name(),
            own.name(),
        );
        let mut exchange =
            Exchange { is_combine: 1, is_split: sums.is_none().into(), ..self.exchange(found, results.width, |_| 0)? };
        if let Some(sums) = sums {
            sums.check(self, exchange)?;
        }
        if self.layout() == Layout::ByRank {
            exchange.capacity = self.capacity("results", results.rows.len() as u64, exchange.width)?;
        }
        Ok(exchange)
    }

    fn inbox_results(&self, exchange: Exchange) -> slots::Results {
        let (rows, capacity) = (self.channel.in_bank(self.inbox.rows), self.shape().max_tokens as u32);
        slots::Results { rows, capacity, row_bytes: exchange.row_bytes() }
    }

    fn returning(&self, exchange: Exchange, [rows, labels, offsets]: [Side; 3], way: Way) -> Result<Return> {
        let (count, top_k) = (rows_in(rows.name, rows.len, exchange.width.into(), "a row")?, self.experts().top_k);
        let (capacity, labels_per_row) = match self.layout() {
            Layout::ByRank => (exchange.capacity, top_k),
            Layout::ByExpert => self.require_offsets(offsets).map(|()| (count.min(i32::MAX as u64) as u32, 1))?,
        };
        require_rows(labels, count, labels_per_row, "rows")?;
        Ok(Return {
            link: self.channel.link(way),
            rows: rows.place.local(),
            labels: labels.place.slice(labels.len).into(),
            offsets: offsets.place.slice(offsets.len).into(),
            to: self.inbox_results(exchange),
            capacity,
            top_k,
        })
    }
}
