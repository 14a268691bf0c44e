//! The records, kept up to date by reading only those that change.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::sync::Arc;

use gpuslice_host::disk;
use gpuslice_host::store::Store;
use gpuslice_model::Result;
use gpuslice_model::slice::Slice;
use nix::sys::inotify::{AddWatchFlags, InotifyEvent, WatchDescriptor};

use super::inbox::Inbox;

#[derive(Default)]
pub struct Records {
    /// By key.
    pub slices: BTreeMap<String, Arc<Slice>>,
    /// Of the state folder, and of its folder of slices.
    root: Option<WatchDescriptor>,
    all: Option<WatchDescriptor>,
    /// Of each slice's folder.
    keys: HashMap<WatchDescriptor, String>,
    changed: BTreeSet<String>,
    is_listed: bool,
}

impl Records {
    pub fn hear(&mut self, event: &InotifyEvent) {
        let name = event.name.as_deref().and_then(OsStr::to_str);
        if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
            self.is_listed = false;
        } else if Some(event.wd) == self.root {
            self.is_listed &= self.all.is_some();
        } else if Some(event.wd) == self.all {
            self.changed.extend(name.map(String::from));
            if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                (self.all, self.is_listed) = (None, false);
            }
        } else if let Some(key) = self.keys.get(&event.wd) {
            self.changed.insert(key.clone());
            if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                self.keys.remove(&event.wd);
            }
        }
    }

    /// Says whether any has changed.
    pub fn refresh(&mut self, store: Store, inbox: &Inbox) -> Result<bool> {
        let folder = store.slices_folder();
        let comes_or_goes = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
        if !std::mem::replace(&mut self.is_listed, true) {
            self.root = inbox.watch(store.root, AddWatchFlags::IN_CREATE)?;
            self.all = inbox.watch(&folder, comes_or_goes)?;
            let listed = disk::list(&folder)?;
            self.changed.extend(listed.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())));
            self.changed.extend(self.slices.keys().cloned());
        }
        let mut has_changed = false;
        for key in std::mem::take(&mut self.changed) {
            let watch = inbox.watch(&folder.join(&key), AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE)?;
            self.keys.extend(watch.map(|watch| (watch, key.clone())));
            let slice = store.recorded_one(&key)?;
            if slice.as_ref() != self.slices.get(&key).map(Arc::as_ref) {
                has_changed = true;
                match slice {
                    Some(slice) => self.slices.insert(key, slice.into()),
                    None => self.slices.remove(&key),
                };
            }
        }
        Ok(has_changed)
    }
}
