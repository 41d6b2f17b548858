//! The values that the flags of `symfuse bench` take.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use symfuse::{Algorithm, F8E4M3, F8E5M2, ReduceOp, bf16, f16};
use symfuse_harness::DataType;
use symfuse_harness::timing::Blocking;
use symfuse_support::operation::Combine;

/// A value, after its name on the command line.
pub type Named<T> = (&'static str, T);

pub const DATA_TYPES: &[Named<DataType>] = &[
    ("int8", DataType::of::<i8>()),
    ("uint8", DataType::of::<u8>()),
    ("int16", DataType::of::<i16>()),
    ("uint16", DataType::of::<u16>()),
    ("int32", DataType::of::<i32>()),
    ("uint32", DataType::of::<u32>()),
    ("int64", DataType::of::<i64>()),
    ("uint64", DataType::of::<u64>()),
    ("half", DataType::of::<f16>()),
    ("float", DataType::of::<f32>()),
    ("double", DataType::of::<f64>()),
    ("bfloat16", DataType::of::<bf16>()),
    ("f8e4m3", DataType::of::<F8E4M3>()),
    ("f8e5m2", DataType::of::<F8E5M2>()),
];

pub const OPERATORS: &[Named<Combine>] = &[
    ("sum", Combine::Op(ReduceOp::Sum)),
    ("prod", Combine::Op(ReduceOp::Product)),
    ("max", Combine::Op(ReduceOp::Max)),
    ("min", Combine::Op(ReduceOp::Min)),
    ("avg", Combine::Op(ReduceOp::Average)),
    ("mulsum", Combine::PreMulSum),
];

pub const ALGORITHMS: &[Named<Algorithm>] = &[
    ("lsa", Algorithm::Lsa),
    ("one-shot", Algorithm::OneShot),
    ("two-shot", Algorithm::TwoShot),
    ("dense-one-shot", Algorithm::DenseOneShot),
    ("dense-two-shot", Algorithm::DenseTwoShot),
    ("pull", Algorithm::Pull),
    ("ring", Algorithm::Ring),
    ("multimem", Algorithm::Multimem),
];

pub fn one_of<T: Copy + Send + Sync>(table: &'static [Named<T>]) -> impl TypedValueParser<Value = Named<T>> {
    PossibleValuesParser::new(table.iter().map(|&(name, _)| name)).map(move |name| select(table, &name)[0])
}

pub fn one_or_all<T: Send + Sync>(table: &'static [Named<T>]) -> impl TypedValueParser<Value = &'static [Named<T>]> {
    PossibleValuesParser::new(table.iter().map(|&(name, _)| name).chain(["all"])).map(move |name| select(table, &name))
}

fn select<T>(table: &'static [Named<T>], wanted: &str) -> &'static [Named<T>] {
    table.iter().find(|(name, _)| *name == wanted).map_or(table, std::slice::from_ref)
}

pub fn blocking() -> impl TypedValueParser<Value = Blocking> {
    let modes = [Blocking::Never, Blocking::Barrier, Blocking::Wait, Blocking::UntimedBarrier];
    clap::value_parser!(u8).range(0..=3).map(move |number| modes[usize::from(number)])
}

pub fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    bytes.map(|bytes| bytes as usize).map_err(|_| "write a size such as 4096, 64K, 0.5M or 1GiB")
}

/// A number from 1 to `most`, in digits.
pub fn count(most: u32) -> impl TypedValueParser<Value = u32> {
    move |text: &str| {
        let number = text.parse().ok().filter(|number| (1..=most).contains(number));
        number.ok_or_else(|| format!("write a number from 1 to {most}, in digits"))
    }
}

pub fn switch(text: &str) -> Result<bool, &'static str> {
    ["0", "1"].contains(&text).then_some(text == "1").ok_or("write 0 or 1")
}

/// Whether the value of `-R` asks for windows.
pub fn is_window(text: &str) -> Result<bool, &'static str> {
    let why = "symfuse's kernels have no use for other registrations; give -R 0 for plain buffers or -R 2 for windows";
    ["0", "2"].contains(&text).then_some(text == "2").ok_or(why)
}

/// `None` for every rank in turn.
pub type Root = Option<u32>;

pub fn root(text: &str) -> Result<Root, &'static str> {
    (!["all", "-1"].contains(&text)).then(|| text.parse()).transpose().map_err(|_| "write a rank's number, or all")
}
