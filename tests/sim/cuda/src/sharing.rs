//! Memory that crosses to another process: by a descriptor, or by an IPC handle.

use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;

use gpuslice_sim_kernel::abi::{ExportInfo, ExportObjects, Handle, ImportObjects, Plain, command};
use gpuslice_sim_kernel::client::Device;
use gpuslice_sim_kernel::{Out, c_api};

use crate::contexts::current_handle;
use crate::mappings::Mapped;
use crate::memory::{Backing, Block};
use crate::physical::Physical;
use crate::virtual_memory::{Allocation, HANDLE_DESCRIPTOR};
use crate::{Result, driver, error, from_status, put, state};

/// `CUipcMemHandle`
#[repr(C)]
struct IpcHandle {
    client: Handle,
    object: Handle,
    size: u64,
    instance: u32,
    unused: [u32; 11],
}

fn device_with(instance: u32) -> Result<Device> {
    driver()?.devices.iter().find(|device| device.card.minor == instance).copied().ok_or(error::INVALID_DEVICE)
}

fn export(memory: &Physical) -> Result<i32> {
    let (machine, client) = (driver()?.machine, &driver()?.client);
    let file = machine.open_device("nvidiactl").map_err(|_| error::OPERATING_SYSTEM)?;
    let (fd, device) = (file.as_raw_fd(), memory.device.device);
    let mut params = ExportObjects { fd, device, max_objects: 1, count: 1, ..ExportObjects::zeroed() };
    params.objects[0] = memory.handle;
    client.control(client.handle, command::EXPORT_OBJECTS_TO_FD, &mut params).map_err(from_status)?;
    Ok(file.into_raw_fd())
}

fn import(fd: i32) -> Result<Physical> {
    let client = &driver()?.client;
    let mut info = ExportInfo { fd, ..ExportInfo::zeroed() };
    client.control(client.handle, command::GET_EXPORT_INFO, &mut info).map_err(from_status)?;
    let device = device_with(info.instance)?;
    let handle = client.with_new_handle(|handle| {
        let mut params = ImportObjects { fd, parent: device.device, count: 1, ..ImportObjects::zeroed() };
        params.objects[0] = handle;
        client.control(client.handle, command::IMPORT_OBJECTS_FROM_FD, &mut params)
    });
    let size = u64::from_le_bytes(std::array::from_fn(|at| info.metadata[at]));
    Ok(Physical { device, handle: handle.map_err(from_status)?, size })
}

c_api! {
    fn cuMemExportToShareableHandle(fd: Out<i32>, handle: usize, kind: u32, _flags: u64) {
        match state()?.allocations.get(handle) {
            Ok(Allocation { memory, exportable: true }) if kind == HANDLE_DESCRIPTOR => put(fd, export(memory)?),
            _ => Err(error::INVALID_VALUE),
        }
    }

    fn cuMemImportFromShareableHandle(handle: Out<usize>, fd: usize, kind: u32) {
        let fd = fd.try_into().ok().filter(|_| kind == HANDLE_DESCRIPTOR).ok_or(error::INVALID_VALUE)?;
        put(handle, state()?.allocations.add(Allocation { memory: Arc::new(import(fd)?), exportable: false }))
    }

    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) {
        let (client, mut state) = (&driver()?.client, state()?);
        let memory = match &state.blocks.holding(address, 1)?.backing {
            Backing::Whole(mapped) => &mapped.memory,
            _ => return Err(error::INVALID_VALUE),
        };
        client.share(memory.handle).map_err(from_status)?;
        let (object, size, instance) = (memory.handle, memory.size, memory.device.card.minor);
        put(handle, IpcHandle { client: client.handle, object, size, instance, unused: [0; 11] })
    }

    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2 (address: Out<u64>, shared: IpcHandle, _flags: u32) {
        let mut state = state()?;
        state.contexts.current()?;
        let (device, size) = (device_with(shared.instance)?, shared.size);
        let handle = driver()?.client.duplicate(device.device, shared.client, shared.object);
        let memory = Physical { device, handle: handle.map_err(|_| error::INVALID_HANDLE)?, size };
        let backing = Backing::Whole(Mapped::new(memory)?);
        put(address, state.blocks.add(Block { size, context: current_handle(), backing })?)
    }
}
