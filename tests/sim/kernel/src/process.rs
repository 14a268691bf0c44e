//! State that belongs to one process and is not inherited by `fork`.

use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;

/// Like a `OnceLock`, but empty again in a forked child, where the parent's locks may be held by nobody.
pub struct PerProcess<T>(AtomicPtr<(u32, OnceLock<T>)>);

impl<T: Send + Sync> PerProcess<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    pub fn cell(&self) -> &'static OnceLock<T> {
        let pid = std::process::id();
        loop {
            let seen = self.0.load(SeqCst);
            // SAFETY: the pointer is null or a box that is never freed.
            if let Some((_, cell)) = unsafe { seen.as_ref() }.filter(|(owner, _)| *owner == pid) {
                return cell;
            }
            let _ = self.0.compare_exchange(seen, Box::into_raw(Box::new((pid, OnceLock::new()))), SeqCst, SeqCst);
        }
    }
}
