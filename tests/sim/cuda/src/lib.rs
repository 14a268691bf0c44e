//! The stand-in `libcuda.so.1`: CUDA's driver API, turned into the requests that the real library makes.
//!
//! A context takes 500 MiB (16 with `--small-contexts`), a managed mapping of 2 MiB, a group of eight compute channels
//! and three groups for copies. Blocks up to 1 MiB share a page of 2 MiB and larger ones are rounded up to it; pools
//! grow in steps of 32 MiB; handles and addresses are used again at once. Managed memory comes to a card all at once. A
//! block's content is one byte, and setting or reading it is work for a copy channel. A kernel named `spin` works for
//! as many nanoseconds as its one `u64` parameter says, and any other for 1 µs.
//!
//! Unlike the real library, it reads a card's total at each call, and the addresses that it gives the program are not
//! those that it maps for the card. To reach more of the limiter, a stack of another size than the default and pinned
//! memory come by the older heap request, and a context's buffers are freed only through their parent.

mod arrays;
mod channels;
mod contexts;
mod devices;
mod graphs;
mod managed;
mod mappings;
mod memory;
mod modules;
mod physical;
mod pools;
mod sharing;
mod virtual_memory;
mod windows;
mod work;

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use gpuslice_sim_kernel::abi::{Plain, Status, UvmInitialize, status, uvm};
use gpuslice_sim_kernel::client::{self, Client, Device};
use gpuslice_sim_kernel::machine::Machine;
use gpuslice_sim_kernel::{Out, PerProcess, c_api};

mod error {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NOT_INITIALIZED: u32 = 3;
    pub const NO_DEVICE: u32 = 100;
    pub const INVALID_DEVICE: u32 = 101;
    pub const INVALID_CONTEXT: u32 = 201;
    pub const ALREADY_MAPPED: u32 = 208;
    pub const INVALID_PTX: u32 = 218;
    pub const OPERATING_SYSTEM: u32 = 304;
    pub const INVALID_HANDLE: u32 = 400;
    pub const NOT_FOUND: u32 = 500;
    pub const ILLEGAL_ADDRESS: u32 = 700;
    pub const NOT_PERMITTED: u32 = 800;
    pub const UNKNOWN: u32 = 999;
}

type Result<T> = std::result::Result<T, u32>;

fn from_status(status: Status) -> u32 {
    match status {
        status::NO_MEMORY => error::OUT_OF_MEMORY,
        status::INSUFFICIENT_PERMISSIONS => error::NOT_PERMITTED,
        status::INVALID_ARGUMENT => error::INVALID_VALUE,
        status::CHANNEL_FAULT => error::ILLEGAL_ADDRESS,
        client::IOCTL_FAILED => error::OPERATING_SYSTEM,
        _ => error::UNKNOWN,
    }
}

fn put<T>(out: Out<T>, value: T) -> Result<()> {
    out.put(value).ok_or(error::INVALID_VALUE)
}

/// Things that the program knows by an opaque handle.
struct Table<T>(BTreeMap<usize, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    fn add(&mut self, value: T) -> usize {
        // The lowest handles are CUDA's names for the default streams.
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, SeqCst);
        self.0.insert(handle, value);
        handle
    }

    fn get(&mut self, handle: usize) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(error::INVALID_HANDLE)
    }

    fn take(&mut self, handle: usize) -> Result<T> {
        self.0.remove(&handle).ok_or(error::INVALID_HANDLE)
    }
}

struct Driver {
    machine: &'static Machine,
    client: Client,
    uvm: File,
    /// By ordinal.
    devices: Vec<Device>,
    addresses: Mutex<mappings::Addresses>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    contexts: contexts::Contexts,
    blocks: memory::Blocks,
    pools: pools::Pools,
    allocations: virtual_memory::Allocations,
    modules: Table<modules::Module>,
    graphs: Table<graphs::Graph>,
    streams: Table<work::Stream>,
    events: Table<Option<work::Mark>>,
}

fn driver_cell() -> &'static OnceLock<Result<Driver>> {
    static DRIVER: PerProcess<Result<Driver>> = PerProcess::empty();
    DRIVER.cell()
}

fn driver() -> Result<&'static Driver> {
    driver_cell().get().and_then(|driver| driver.as_ref().ok()).ok_or(error::NOT_INITIALIZED)
}

fn state() -> Result<MutexGuard<'static, State>> {
    Ok(driver()?.state.lock().unwrap_or_else(PoisonError::into_inner))
}

fn start() -> Result<Driver> {
    // As with the real library, a child that was forked after cuInit cannot use CUDA.
    static FIRST_PID: AtomicU32 = AtomicU32::new(0);
    FIRST_PID.compare_exchange(0, std::process::id(), SeqCst, SeqCst).map_err(|_| error::NOT_INITIALIZED)?;

    let machine = client::connect().ok_or(error::NO_DEVICE)?;
    machine.open_device("nvidiactl").map_err(|_| error::NO_DEVICE)?;
    let client = Client::open(machine).map_err(from_status)?;
    let cards = devices::visible(machine.granted_cards())?;
    let open = |card| client.open_device(card).map_err(from_status);
    let devices = cards.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let uvm = machine.open_device("nvidia-uvm").map_err(|_| error::UNKNOWN)?;
    let mut request = UvmInitialize::zeroed();
    // SAFETY: the request has this layout and holds no pointer.
    unsafe { client::ioctl(&uvm, uvm::INITIALIZE, &mut request) }.map_err(|_| error::UNKNOWN)?;
    if request.status != status::OK {
        return Err(from_status(request.status));
    }
    devices.iter().try_for_each(|device| windows::map_doorbell(machine, &client, device))?;
    Ok(Driver { machine, client, uvm, devices, addresses: Mutex::default(), state: Mutex::default() })
}

c_api! {
    fn cuInit(flags: u32) {
        if flags != 0 {
            return Err(error::INVALID_VALUE);
        }
        driver_cell().get_or_init(start).as_ref().map(drop).map_err(|code| *code)
    }
}
