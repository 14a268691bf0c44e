//! What makes the limiter a preloadable library: the functions that it exports in the C library's stead, its
//! constructor and destructor, and its heap.

mod binding;
mod elf;
mod loading;
mod next;
mod own_path;
mod per_process;
mod runtime;
mod sandbox;
mod wrappers;

use wrappers::{LIMITER, wrappers};

extern "C" fn at_load() {
    next::find();
    // SAFETY: constructors run after all that the program links is relocated. Should this fail, CUDA is refused later.
    let _ = unsafe { binding::bind(wrappers(), |object| object.soname().is_some_and(loading::is_the_drivers)) };
}

extern "C" fn at_exit() {
    if let Some(limiter) = LIMITER.existing() {
        limiter.leave();
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;
