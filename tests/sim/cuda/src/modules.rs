//! Modules of PTX text, of which only the globals' sizes and the kernels' names are read.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};

use gpuslice_sim_kernel::{Out, c_api};

use crate::contexts::current_handle;
use crate::memory::allocate;
use crate::{Result, error, put, state};

/// The handle of any kernel named `spin`, whose one parameter is its work in nanoseconds.
pub const SPIN: usize = 0x100;
/// The handle of any other kernel.
pub const SHORT_KERNEL: usize = 0x110;

pub struct Module {
    pub context: usize,
    kernels: Vec<String>,
    /// One block holds all the globals.
    block: Option<u64>,
    /// Offset and size.
    globals: BTreeMap<String, (u64, u64)>,
}

fn text(pointer: *const c_char) -> Result<String> {
    if pointer.is_null() {
        return Err(error::INVALID_VALUE);
    }
    // SAFETY: CUDA's callers pass names and PTX as C strings.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into())
}

/// Reads a declaration such as `.visible .global .align 8 .b8 table[1024];`.
fn global(statement: &str) -> Option<(String, u64)> {
    let mut words = statement.split('=').next()?.split_whitespace().skip_while(|word| *word != ".global");
    let bits = words.find_map(|word| word.strip_prefix('.')?.get(1..)?.parse::<u64>().ok())?;
    let mut parts = words.next()?.split(['[', ']']).filter(|part| !part.is_empty());
    let name = parts.next()?.into();
    Some((name, parts.try_fold(bits / 8, |size, length| size.checked_mul(length.parse().ok()?))?))
}

fn load(ptx: &str) -> Result<usize> {
    let code: Vec<_> = ptx.lines().filter_map(|line| line.split("//").next()).collect();
    let code = code.join("\n");
    if !code.contains(".version") {
        return Err(error::INVALID_PTX);
    }
    let entry_name = |rest: &str| Some(rest.split('(').next()?.trim().into());
    let kernels = code.split(".entry").skip(1).filter_map(entry_name).collect();
    let (mut globals, mut total) = (BTreeMap::new(), 0u64);
    for (name, size) in code.split(';').filter_map(global) {
        globals.insert(name, (total, size));
        total = total.saturating_add(size);
    }
    let mut state = state()?;
    state.contexts.current()?;
    let block = (total > 0).then(|| allocate(&mut state, total)).transpose()?;
    Ok(state.modules.add(Module { context: current_handle(), kernels, block, globals }))
}

c_api! {
    fn cuModuleLoadData | cuModuleLoadDataEx (module: Out<usize>, image: *const c_char) {
        put(module, load(&text(image)?)?)
    }

    fn cuModuleUnload(module: usize) {
        let mut state = state()?;
        state.modules.take(module)?.block.map_or(Ok(()), |block| state.blocks.free(block))
    }

    fn cuModuleGetFunction(function: Out<usize>, module: usize, name: *const c_char) {
        let name = text(name)?;
        if !state()?.modules.get(module)?.kernels.contains(&name) {
            return Err(error::NOT_FOUND);
        }
        put(function, if name == "spin" { SPIN } else { SHORT_KERNEL })
    }

    fn cuModuleGetGlobal_v2(address: Out<u64>, size: Out<u64>, module: usize, name: *const c_char) {
        let mut state = state()?;
        let module = state.modules.get(module)?;
        let (offset, bytes) = *module.globals.get(&text(name)?).ok_or(error::NOT_FOUND)?;
        // Either result may be declined with a null pointer.
        address.put(module.block.unwrap_or(0) + offset);
        size.put(bytes);
        Ok(())
    }
}
