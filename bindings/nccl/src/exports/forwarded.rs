//! The rest of NCCL's functions, for a program that opens this library by its path and looks them up in it.

use std::ffi::{c_char, c_int};

use crate::nccl::abi::{Status, Team, export};
use crate::nccl::real::real;

/// A parameter is a pointer or an integer, which a register holds whatever its type, unless it says otherwise.
macro_rules! forward {
    ($($answer:ty: $($name:ident($($parameter:ident $(: $type:ty)?),*))*;)*) => {$($(
        export! {
            fn $name($($parameter: forward!(@type $($type)?)),*) -> $answer = real!($name($($parameter),*));
        }
    )*)*};
    (@type) => { usize };
    (@type $type:ty) => { $type };
}

forward! {
    Status:
        ncclGetVersion(version)
        ncclGetUniqueId(id)
        ncclSetEncryption(config)
        ncclMemAlloc(memory, bytes)
        ncclMemFree(memory)

        ncclCommCount(comm, count)
        ncclCommCuDevice(comm, device)
        ncclCommUserRank(comm, rank)
        ncclCommGetUniqueId(comm, id)
        ncclCommQueryProperties(comm, properties)
        ncclCommMemStats(comm, statistic, value)
        ncclCommSuspend(comm, flags)
        ncclCommResume(comm)
        ncclCommRegister(comm, memory, bytes, handle)
        ncclCommDeregister(comm, handle)

        ncclPutSignal(data, count, data_type, peer, window, offset, signal, context, flags, comm, stream)
        ncclSignal(peer, signal, context, flags, comm, stream)
        ncclWaitSignal(count, signals, comm, stream)

        ncclDevCommCreate(comm, requirements, dev_comm)
        ncclDevCommDestroy(comm, dev_comm)
        ncclWinGetUserPtr(comm, window, memory)
        ncclGetLsaDevicePointer(window, offset, rank, pointer)
        ncclGetPeerDevicePointer(window, offset, peer, pointer)
        ncclGetLsaMultimemDevicePointer(window, offset, pointer)
        ncclGetMultimemDevicePointer(window, offset, multimem, pointer)
        ncclGetCftDeviceLeInfo(window, offset, peer, team: Team, endpoint, endpoint_offset)
        ncclGetMultimemDeviceLeInfo(window, offset, endpoint, endpoint_offset)
        ncclGetPeerDeviceLeInfo(window, offset, peer, endpoint, endpoint_offset)
        ncclLsaBarrierCreateRequirement(team: Team, barriers, handle, requirement)
        ncclGinBarrierCreateRequirement(comm, team: Team, barriers, handle, requirement)
        ncclGinInboxA2ACreateRequirement(team: Team, blocks, size, handle, requirement)
        ncclGinOutboxCreateRequirement(blocks, size, handle, requirement)
        ncclLLA2ACreateRequirement(blocks, slots, handle, requirement)

        ncclParamBind(handle, key)
        ncclParamGet(handle, value, room, length)
        ncclParamGetAllParameterKeys(keys, count)
        ncclParamGetParameter(key, value, length)
        ncclParamGetStr(handle, value)
        ncclParamGetI8(handle, value) ncclParamGetI16(handle, value) ncclParamGetI32(handle, value) ncclParamGetI64(handle, value)
        ncclParamGetU8(handle, value) ncclParamGetU16(handle, value) ncclParamGetU32(handle, value) ncclParamGetU64(handle, value);
    c_int:
        ncclLLA2ACalcSlots(elements, element_bytes)
        ncclTeamRankToLsa(comm, team: Team, rank)
        ncclTeamRankToWorld(comm, team: Team, rank);
    Team:
        ncclTeamWorld(comm) ncclTeamLsa(comm) ncclTeamRail(comm) ncclTeamCft(comm, mode) ncclTeamCftMultimem(comm);
    *const c_char:
        ncclGetErrorString(status);
    ():
        ncclParamDumpAll() ncclResetDebugInit() ncclResetDebugInitInternal();
}
