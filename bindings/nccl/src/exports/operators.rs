//! The scalars of pre-multiplied sums, which `SYMFUSE_REPRODUCIBLE` needs.

use std::ffi::c_int;

use symfuse_host::nccl_element;

use crate::comm::Comm;
use crate::lock::lock;
use crate::nccl::abi::{Handle, SUCCESS, Status, export};
use crate::nccl::real::real;

const ON_HOST: c_int = 1;

export! {
    fn ncclRedOpCreatePreMulSum(op: *mut c_int, scalar: *const u8, data_type: c_int, residence: c_int, comm: Handle) -> Status = {
        let status = real!(ncclRedOpCreatePreMulSum(op, scalar, data_type, residence, comm));
        if let (SUCCESS, ON_HOST, Some(comm), Some(element)) = (status, residence, Comm::find(comm), nccl_element(data_type)) {
            let mut bits = [0; 8];
            scalar.copy_to_nonoverlapping(bits.as_mut_ptr(), element.bytes());
            lock(&comm.scalars).insert(*op, u64::from_le_bytes(bits));
        }
        status
    };

    fn ncclRedOpDestroy(op: c_int, comm: Handle) -> Status = {
        if let Some(comm) = Comm::find(comm) {
            lock(&comm.scalars).remove(&op);
        }
        real!(ncclRedOpDestroy(op, comm))
    };
}
