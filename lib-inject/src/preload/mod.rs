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

/// gcc's AddressSanitizer aborts if any library is loaded before its own, lest that one replace `malloc`. The limiter
/// does not, and passes on the calls that both wrap. A program's own function of this name comes before this one.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const core::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;
