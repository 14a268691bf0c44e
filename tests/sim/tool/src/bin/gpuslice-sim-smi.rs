//! A small `nvidia-smi`. Like the real one, it asks the NVML that the loader finds.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, bail, ensure};

const DEFAULT_FIELDS: &str = "index,name,uuid,memory.used,memory.total,utilization.gpu";
const MEMORY_V2: u64 = 2 << 24 | 40;

struct Nvml(*mut c_void);

impl Nvml {
    fn load() -> Result<Self> {
        let beside = std::env::current_exe()?.with_file_name("../lib/x86_64-linux-gnu/libnvidia-ml.so.1");
        let names = [CString::new(beside.into_os_string().into_vec())?, c"libnvidia-ml.so.1".into()];
        // SAFETY: the names are C strings, and NVML has no unsafe initialisers.
        let mut handles = names.iter().map(|name| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) });
        Ok(Self(handles.find(|handle| !handle.is_null()).context("cannot load libnvidia-ml.so.1")?))
    }

    /// Calls a function of up to three word-sized arguments.
    ///
    /// # Safety
    /// The arguments must be those that the function documents.
    unsafe fn call(&self, name: &CStr, [a, b, c]: [usize; 3]) -> Result<()> {
        type Function = unsafe extern "C" fn(usize, usize, usize) -> u32;
        // SAFETY: the caller's promise; spare arguments in registers are ignored.
        let code = unsafe {
            let function = std::mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(self.0, name.as_ptr()));
            function.with_context(|| format!("NVML has no {name:?}"))?(a, b, c)
        };
        ensure!(code == 0, "{name:?} failed with {code}");
        Ok(())
    }

    fn field(&self, index: usize, field: &str) -> Result<(String, &'static str)> {
        let (mut device, mut text, mut rates, mut memory) = (0usize, [0u8; 96], [0u32; 2], [MEMORY_V2, 0, 0, 0, 0]);
        let (text_at, memory_at) = (&raw mut text as usize, &raw mut memory as usize);
        // SAFETY: each buffer has the size of what its function writes.
        let answer = unsafe {
            self.call(c"nvmlDeviceGetHandleByIndex_v2", [index, &raw mut device as usize, 0])?;
            match field {
                "index" => Ok(()),
                "name" => self.call(c"nvmlDeviceGetName", [device, text_at, text.len()]),
                "uuid" => self.call(c"nvmlDeviceGetUUID", [device, text_at, text.len()]),
                "driver_version" => self.call(c"nvmlSystemGetDriverVersion", [text_at, text.len(), 0]),
                "utilization.gpu" => self.call(c"nvmlDeviceGetUtilizationRates", [device, &raw mut rates as usize, 0]),
                "memory.total" | "memory.free" | "memory.used" => {
                    self.call(c"nvmlDeviceGetMemoryInfo_v2", [device, memory_at, 0])
                }
                _ => bail!("the simulated nvidia-smi has no field {field:?}"),
            }
        };
        let [_, total, _, free, used] = memory.map(|bytes| ((bytes >> 20).to_string(), " MiB"));
        Ok(match field {
            _ if answer.is_err() => ("[N/A]".into(), ""),
            "index" => (index.to_string(), ""),
            "utilization.gpu" => (rates[0].to_string(), " %"),
            "memory.total" => total,
            "memory.free" => free,
            "memory.used" => used,
            _ => (CStr::from_bytes_until_nul(&text)?.to_string_lossy().into(), ""),
        })
    }
}

fn main() -> Result<()> {
    let (mut fields, mut format, mut list) = (DEFAULT_FIELDS.to_owned(), String::new(), false);
    for argument in std::env::args().skip(1) {
        match argument.split_once('=') {
            Some(("--query-gpu", value)) => fields = value.into(),
            Some(("--format", value)) => format = value.into(),
            None if argument == "-L" => list = true,
            _ => bail!("the simulated nvidia-smi takes -L, --query-gpu=FIELDS and --format=csv[,noheader][,nounits]"),
        }
    }
    let (nvml, mut count) = (Nvml::load()?, 0u32);
    // SAFETY: the first takes nothing, and the second writes an unsigned int.
    unsafe {
        nvml.call(c"nvmlInit_v2", [0; 3])?;
        nvml.call(c"nvmlDeviceGetCount_v2", [&raw mut count as usize, 0, 0])?;
    }
    if !list && !format.contains("noheader") {
        println!("{}", fields.replace(',', ", "));
    }
    for index in 0..count as usize {
        if list {
            println!("GPU {index}: {} (UUID: {})", nvml.field(index, "name")?.0, nvml.field(index, "uuid")?.0);
            continue;
        }
        let show = |(value, unit): (String, &str)| if format.contains("nounits") { value } else { value + unit };
        let row: Result<Vec<_>> = fields.split(',').map(|field| nvml.field(index, field.trim()).map(show)).collect();
        println!("{}", row?.join(", "));
    }
    Ok(())
}
