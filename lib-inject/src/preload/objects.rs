//! The ELF objects that are loaded into the process, and the words in which the loader has put their imports.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::slice;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use syscalls::{Errno, Sysno, syscall};

const PAGE: usize = 4096;
const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_e552;
const PF_W: u32 = 2;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
/// `R_X86_64_64`, `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`: each stores a symbol's address.
const STORES_ADDRESS: [u32; 3] = [1, 6, 7];
const SYMBOL_BYTES: usize = 24;

/// The start of `dl_phdr_info`. Only the loader makes one, and keeps the object loaded while it is borrowed.
#[repr(C)]
pub struct Object {
    pub base: usize,
    path: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

/// `Elf64_Phdr`
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

/// `Elf64_Rela`
#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

/// A word that holds the address of an imported function.
pub struct Import<'a> {
    pub name: &'a CStr,
    word: &'a AtomicUsize,
    object: &'a Object,
}

/// Calls `visit` for each object in the limiter's own namespace.
pub fn each<F: FnMut(&Object)>(mut visit: F) {
    unsafe extern "C" {
        fn dl_iterate_phdr(
            call: unsafe extern "C" fn(&Object, usize, *mut c_void) -> c_int,
            with: *mut c_void,
        ) -> c_int;
    }
    unsafe extern "C" fn call<F: FnMut(&Object)>(object: &Object, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the closure below, which outlasts the walk.
        unsafe { (*visit.cast::<F>())(object) };
        0
    }
    // SAFETY: `call` gets the type of closure that it expects.
    unsafe { dl_iterate_phdr(call::<F>, (&raw mut visit).cast()) };
}

impl Object {
    /// The name that it was built with, whatever its file is called.
    pub fn soname(&self) -> Option<&CStr> {
        self.string(self.dynamic(DT_SONAME)?)
    }

    /// Where its segments start and end.
    pub fn span(&self) -> core::ops::Range<usize> {
        let starts = self.segments(PT_LOAD).map(|segment| self.base + segment.address);
        let ends = self.segments(PT_LOAD).map(|segment| self.base + segment.address + segment.size);
        starts.min().unwrap_or(0)..ends.max().unwrap_or(0)
    }

    pub fn imports(&self) -> impl Iterator<Item = Import<'_>> {
        // The relative relocations come first. They name no symbol, and libcuda has very many.
        let data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(self.dynamic(DT_RELACOUNT).unwrap_or(0));
        let symbols = self.table(DT_SYMTAB);
        let all = data.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        all.filter(|entry| STORES_ADDRESS.contains(&entry.kind) && entry.addend == 0).filter_map(move |entry| {
            let word = (self.base + entry.offset) as *mut usize;
            // SAFETY: the loader has used the same symbol, which starts with its name's offset, and the same word.
            unsafe {
                let name = self.string(*((symbols? + entry.symbol as usize * SYMBOL_BYTES) as *const u32) as usize)?;
                word.is_aligned().then(|| Import { name, word: AtomicUsize::from_ptr(word), object: self })
            }
        })
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &Segment> {
        // SAFETY: the loader's own list.
        let all = unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) };
        all.iter().filter(move |segment| segment.kind == kind)
    }

    fn dynamic(&self, tag: usize) -> Option<usize> {
        let segment = self.segments(PT_DYNAMIC).next()?;
        // SAFETY: a loaded segment, made of tags and their values.
        let entries: &[[usize; 2]] =
            unsafe { slice::from_raw_parts((self.base + segment.address) as _, segment.size / 16) };
        entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc adds the base to these entries, unless their segment is read-only.
    fn table(&self, tag: usize) -> Option<usize> {
        self.dynamic(tag)
            .map(|address| if self.span().contains(&address) { address } else { self.base.wrapping_add(address) })
    }

    fn string(&self, offset: usize) -> Option<&CStr> {
        // SAFETY: the offset is one that the object itself gives into its strings.
        Some(unsafe { CStr::from_ptr((self.table(DT_STRTAB)? + offset) as *const c_char) })
    }

    fn relocations(&self, table: usize, size: usize) -> &[Relocation] {
        let Some((table, size)) = self.table(table).zip(self.dynamic(size)) else { return &[] };
        // SAFETY: the loader has walked the same table.
        unsafe { slice::from_raw_parts(table as *const Relocation, size / size_of::<Relocation>()) }
    }
}

impl Import<'_> {
    pub fn target(&self) -> usize {
        self.word.load(SeqCst)
    }

    /// # Safety
    /// `function` can stand for the import, and the loader has finished relocating the object.
    pub unsafe fn bind(&self, function: usize) -> Result<(), Errno> {
        let (base, word) = (self.object.base, self.word.as_ptr() as usize);
        let ends = |segment: &Segment| (base + segment.address, base + segment.address + segment.size);
        let mut writable = self.object.segments(PT_LOAD).filter(|segment| segment.flags & PF_W != 0).map(ends);
        if !writable.any(|(start, end)| (start..end).contains(&word)) {
            return Err(Errno::EACCES);
        }
        // The loader has made these pages read-only, with both ends rounded down.
        let mut sealed = self.object.segments(PT_GNU_RELRO).map(ends);
        let is_sealed = sealed.any(|(start, end)| (start / PAGE..end / PAGE).contains(&(word / PAGE)));
        let protect = |access: u32| match is_sealed {
            // SAFETY: the page holds only data, and stays readable.
            true => unsafe { syscall!(Sysno::mprotect, word / PAGE * PAGE, PAGE, access) }.map(drop),
            false => Ok(()),
        };
        protect(PROT_READ | PROT_WRITE)?;
        self.word.store(function, SeqCst);
        protect(PROT_READ)
    }
}
