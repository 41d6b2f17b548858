//! What each process measures.

use std::path::Path;
use std::time::Duration;
use std::{fs, process, thread};

use anyhow::Result;
use symfuse::{Options, World};
use symfuse_harness::{Setting, child};

use crate::cases::{LAYOUTS, LINKED_LAYOUTS, RANKS};
use crate::measure::{collectives, primitives, programs, signals};
use crate::results::Results;

const FIRST_CALL: &str = "first call";
/// How many jobs start together.
const BATCH: usize = 10;
/// NCCL's kernels have no deadline, so the job has one.
const DEADLINE: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    #[value(name = "blocks")]
    Primitives,
    Linked,
    Collectives,
    Signals,
    Inference,
    Moe,
}

pub struct Job {
    name: String,
    part: Part,
    ranks: u32,
    setting: Setting,
    with_rivals: bool,
}

impl Job {
    pub fn all(only: Option<Part>, with_rivals: bool) -> Vec<Self> {
        let job = |name, part, ranks, setting| Self { name, part, ranks, setting, with_rivals };
        let alone = |name: &str, part| job(name.to_owned(), part, 8, Setting::default());
        let mut jobs = vec![alone("primitives", Part::Primitives), alone("linked calls", Part::Linked)];
        jobs.push(alone(FIRST_CALL, Part::Collectives));
        for ranks in RANKS {
            let settings = Setting::all(ranks).into_iter().filter(|setting| with_rivals || setting.is_default());
            jobs.extend(settings.map(|it| job(format!("{ranks} ranks, {it}"), Part::Collectives, ranks, it)));
        }
        jobs.push(job("signals".to_owned(), Part::Signals, 2, Setting::default()));
        for (name, part) in [("inference", Part::Inference), ("moe", Part::Moe)] {
            jobs.extend(RANKS.map(|it| job(format!("{name}, {it} ranks"), part, it, Setting::default())));
        }
        jobs.into_iter().filter(|job| only.is_none_or(|only| only == job.part)).collect()
    }

    /// Its part of [`run`].
    pub fn serve(&self) -> Result<()> {
        // SAFETY: no other thread has started.
        unsafe { symfuse::prepare_shared_gpu(self.ranks) }?;
        thread::spawn(|| {
            thread::sleep(DEADLINE);
            eprintln!("Error: the job did not end within {DEADLINE:?}; check that nothing else uses the GPU");
            process::exit(1);
        });
        let options = Options::new().timeout(DEADLINE / 6);
        let (card, nccl) = (symfuse::gpus()?[0].name.clone(), symfuse::nccl_version(&options)?.to_string());
        let mut results = Results { card, nccl, ..Results::default() };
        // These two have programs that make their own ranks.
        let (ranks, with_rivals) = (self.ranks, self.with_rivals);
        if self.part == Part::Inference {
            return child::serve(|| {
                Results { inference: programs::inference(ranks, with_rivals)?, ..results }.to_json()
            });
        }
        if self.part == Part::Moe {
            return child::serve(|| Results { moe: programs::moe(ranks, with_rivals)?, ..results }.to_json());
        }
        // After an error too, ending the process is quicker than ending NCCL.
        let world = &*Box::leak(Box::new(World::gpu(&vec![0; self.ranks as usize], &options)?));
        child::serve(|| {
            match self.part {
                Part::Primitives => results.primitives = primitives::measure(world, &LAYOUTS)?,
                Part::Linked => results.primitives = primitives::measure(world, &LINKED_LAYOUTS)?,
                Part::Signals => results.signals = signals::measure(world)?,
                _ if self.name == FIRST_CALL => results.first_call_seconds = Some(collectives::first_call(world)?),
                _ => collectives::measure(world, &self.setting, self.with_rivals, &mut results)?,
            }
            results.to_json()
        })
    }
}

/// `file` is written after each job, so a failure loses none before it.
pub fn run(jobs: &[Job], file: &Path) -> Result<Results> {
    let command = |(job, number): (&Job, usize)| {
        let mut command = child::command(number, &job.setting)?;
        command.env_remove("NCCL_MAX_CTAS").envs((job.name == FIRST_CALL).then_some(("CUDA_CACHE_DISABLE", "1")));
        Ok((job.name.clone(), command))
    };
    let mut results = Results::default();
    for (batch, first) in jobs.chunks(BATCH).zip((0..).step_by(BATCH)) {
        for (child, number) in child::start(batch.iter().zip(first..).map(command))?.into_iter().zip(first + 1..) {
            eprintln!("[{number}/{}] {}", jobs.len(), child.name);
            results.add(Results::from_json(&child.run()?)?);
            fs::write(file, results.to_json()?)?;
        }
    }
    Ok(results)
}
