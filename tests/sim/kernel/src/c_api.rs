//! What the simulated libraries need to export C functions.

/// Defines C functions that return an error code, with bodies that return `Result<(), u32>`.
#[macro_export]
macro_rules! c_api {
    ($(fn $name:ident $(| $alias:ident)* ($($arguments:tt)*) $body:block)*) => {
        $($crate::c_api!(@each [$name $($alias)*] ($($arguments)*) $body);)*
    };
    (@each [$($name:ident)*] $arguments:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case, clippy::redundant_closure_call)]
        extern "C" fn $name $arguments -> u32 {
            (|| -> ::std::result::Result<(), u32> { $body })().err().unwrap_or(0)
        }
    )*};
}

/// A C caller's pointer to where a result goes. Only a C caller can make one.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Returns none if the pointer is null.
    pub fn put(self, value: T) -> Option<()> {
        self.put_all([value])
    }

    /// For a pointer to an array, which the caller has said is long enough.
    pub fn put_all(self, values: impl IntoIterator<Item = T>) -> Option<()> {
        for (at, value) in values.into_iter().enumerate() {
            if self.0.is_null() {
                return None;
            }
            // SAFETY: the C caller promises room for what the function is documented to write.
            unsafe { self.0.add(at).write_unaligned(value) };
        }
        Some(())
    }
}

impl Out<u8> {
    /// Returns none if the text and its NUL do not fit.
    pub fn put_text(self, capacity: usize, text: &str) -> Option<()> {
        (text.len() < capacity).then(|| self.put_all(text.bytes().chain([0])))?
    }
}
