//! Memory that another process owns: by descriptor, or by CUDA's older IPC.
#![forbid(unsafe_code)]

use serde_json::json;

use crate::api::out;
use crate::command::{Failure, Reply};
use crate::cuda::*;
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::route::Block;

/// Maps the memory behind an inherited descriptor, which stays open.
pub fn import(memory: &mut Memory, gpu: &Gpu, descriptor: usize, size: usize) -> Reply {
    let handle = out(|handle| cuMemImportFromShareableHandle(handle, descriptor, HANDLE_DESCRIPTOR))?;
    memory.keep(Block::map_and_release(handle, size, gpu)?)
}

pub fn ipc_handle(memory: &Memory, block: usize) -> Reply {
    let mut handle = IpcHandle([0; 64]);
    cuIpcGetMemHandle(&mut handle, memory.pointer(block)?)?;
    Ok(json!({"handle": handle.0.map(|byte| byte.to_string()).join(",")}))
}

pub fn ipc_open(memory: &mut Memory, handle: &str) -> Reply {
    let bytes: Vec<u8> = handle.split(',').map_while(|byte| byte.parse().ok()).collect();
    let handle = IpcHandle(bytes.try_into().map_err(|_| Failure::fault("an IPC handle has 64 bytes"))?);
    memory.keep(Block::Ipc(out(|pointer| cuIpcOpenMemHandle_v2(pointer, handle, IPC_LAZY_PEER_ACCESS))?))
}
