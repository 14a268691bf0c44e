//! Calls into a library that is opened at its first use, as frameworks open the driver's.

/// Declares a library's functions. Each is looked up once, and a status other than 0 becomes an error.
///
/// Those marked `safe` take only references, plain values and handles, which the driver checks.
macro_rules! library {
    ($file:literal: $($safety:ident fn $name:ident($($arg:ident: $type:ty),* $(,)?);)*) => {
        fn library() -> $crate::command::Result<&'static libloading::Library> {
            static LIBRARY: std::sync::OnceLock<std::result::Result<libloading::Library, libloading::Error>> =
                std::sync::OnceLock::new();
            // SAFETY: the driver's libraries are made to be loaded into any program, and are never unloaded here.
            let library = LIBRARY.get_or_init(|| unsafe { libloading::Library::new($file) });
            library.as_ref().map_err($crate::command::Failure::fault)
        }
        $($crate::api::library!(@$safety $name($($arg: $type),*));)*
    };
    (@safe $name:ident $args:tt) => { $crate::api::library!(@define [] $name $args); };
    (@unsafe $name:ident $args:tt) => { $crate::api::library!(@define [unsafe] $name $args); };
    (@define [$($unsafe:tt)?] $name:ident($($arg:ident: $type:ty),*)) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub $($unsafe)? fn $name($($arg: $type),*) -> $crate::command::Result<()> {
            type Function = unsafe extern "C" fn($($type),*) -> i32;
            static FUNCTION: std::sync::OnceLock<std::result::Result<Function, String>> = std::sync::OnceLock::new();
            let library = library()?;
            let function = FUNCTION.get_or_init(|| {
                // SAFETY: the declaration repeats the signature in NVIDIA's header.
                let symbol = unsafe { library.get::<Function>(stringify!($name).as_bytes()) };
                symbol.map(|symbol| *symbol).map_err(|error| error.to_string())
            });
            let function = function.as_ref().map_err($crate::command::Failure::fault)?;
            // SAFETY: the argument types make it so, or else the function is declared unsafe.
            match unsafe { function($($arg),*) } {
                0 => Ok(()),
                code => Err($crate::command::Failure::Refused { call: stringify!($name), code }),
            }
        }
    };
}
pub(crate) use library;

/// The value that `call` leaves in its output argument.
pub fn out<T: Default>(call: impl FnOnce(&mut T) -> crate::command::Result<()>) -> crate::command::Result<T> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}
