//! Timing and checking one shape.

use symfuse::cudarc::driver::CudaSlice;
use symfuse::{Algorithm, CollectiveOptions, Collectives, ReduceOp, Result, SymBuffer, World};
use symfuse_support::norm::{Buffers, Data, Half, Shape};

use crate::bench::batches::time_in_graph;

/// What is timed. The last three are an all-reduce and then the add-and-norm kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    Fused,
    NormAlone,
    Apart,
    InPlace,
    /// In place, in a buffer that is no window.
    Plain,
}

struct Rank<T> {
    ours: Collectives,
    /// What does a pair's all-reduce, if not `ours`.
    nccl: Option<Collectives>,
    input: SymBuffer<T>,
    sum: SymBuffer<T>,
    plain: Option<CudaSlice<u16>>,
    buffers: Buffers<T>,
}

impl<T: Half> Rank<T> {
    fn call(&mut self, steps: Steps, shape: Shape) -> Result<()> {
        let Self { ours, nccl, input, sum, plain, buffers } = self;
        let (summer, len) = (nccl.as_ref().unwrap_or(ours), shape.len());
        let plain = plain.as_mut().filter(|_| steps == Steps::Plain);
        // SAFETY: any 16 bits are a `T`.
        if let Some(mut plain) = plain.and_then(|plain| unsafe { plain.transmute_mut::<T>(len) }) {
            summer.all_reduce_in_place(&mut plain, ReduceOp::Sum)?;
            return buffers.call(ours, false, (&plain).into(), shape);
        }
        match steps {
            Steps::Fused => return buffers.call(ours, true, input.slice(..len)?.into(), shape),
            Steps::NormAlone => return buffers.call(ours, false, input.slice(..len)?.into(), shape),
            Steps::Apart => summer.all_reduce(input.slice(..len)?, sum.slice_mut(..len)?, ReduceOp::Sum)?,
            Steps::InPlace | Steps::Plain => summer.all_reduce_in_place(sum.slice_mut(..len)?, ReduceOp::Sum)?,
        }
        buffers.call(ours, false, sum.slice(..len)?.into(), shape)
    }
}

pub struct Bench<'a, T> {
    world: &'a World,
    ranks: Vec<Rank<T>>,
}

impl<'a, T: Half> Bench<'a, T> {
    pub fn new(world: &'a World, shapes: &[Shape], algorithm: Algorithm, with_nccl: bool) -> Result<Self> {
        let most = |of: fn(&Shape) -> usize| shapes.iter().map(of).max().unwrap_or(1);
        let largest = Shape { tokens: most(|shape| shape.tokens), hidden: most(|shape| shape.hidden), fp8: None };
        let (len, values) = (largest.len(), Data::<T>::random(1, largest.hidden).input(0, largest));
        let ranks = world.each(|comm| {
            // As a rival, NCCL pays for none of our checks.
            let collectives = |by| Collectives::new(comm, &CollectiveOptions::new().unchecked_nccl(true).algorithm(by));
            let mut rank = Rank {
                plain: comm.stream().filter(|_| with_nccl).map(|stream| stream.alloc_zeros(len)).transpose()?,
                ours: collectives(algorithm)?,
                nccl: with_nccl.then(|| collectives(Algorithm::Nccl)).transpose()?,
                input: comm.alloc(len)?,
                sum: comm.alloc(len)?,
                buffers: Buffers::new(comm, largest, 0)?,
            };
            rank.input.write(&values)?;
            rank.buffers.residual.write(&values)?;
            rank.buffers.weight.write(&values[..largest.hidden]).map(|()| rank)
        })?;
        Ok(Self { world, ranks })
    }

    pub fn load_norm(&mut self, shapes: &[Shape]) -> Result<()> {
        let loaded = self.world.each_with(&mut self.ranks, |_, rank| {
            shapes.iter().try_for_each(|&shape| rank.call(Steps::NormAlone, Shape { tokens: 0, ..shape }))
        });
        loaded.map(drop)
    }

    pub fn time(&mut self, steps: Steps, shape: Shape) -> Result<f64> {
        let bytes = 2 * shape.len() * self.ranks.len();
        // SAFETY: a rank owns its buffers and collectives, and all take the same steps.
        unsafe { time_in_graph(self.world, &mut self.ranks, bytes, |rank| rank.call(steps, shape)) }
    }

    /// Makes one fused call on fresh data, and counts what is wrong on all ranks.
    pub fn check(&mut self, shape: Shape) -> Result<usize> {
        let data = Data::<T>::random(self.ranks.len(), shape.hidden);
        let wrong = self.world.each_with(&mut self.ranks, |comm, rank| {
            let own = comm.rank() as usize;
            rank.input.slice_mut(..shape.len())?.write(&data.input(own, shape))?;
            rank.buffers.fill(&data, own, shape)?;
            comm.host_barrier()?;
            rank.call(Steps::Fused, shape)?;
            comm.host_barrier()?;
            Ok(data.count_wrong(own, shape, &rank.buffers.read(shape)?))
        })?;
        Ok(wrong.into_iter().sum())
    }
}
