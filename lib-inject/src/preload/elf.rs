//! The ELF objects that are loaded into the process, and the words in which the loader has put their imports.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::slice;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::elf::{
    DT_RELA, DT_RELASZ, DT_STRTAB, DT_SYMTAB, Elf_Phdr, Elf_Rela, Elf_Sym, PF_W, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD,
};
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use syscalls::{Errno, Sysno, syscall};

const PAGE: usize = 4096;
const DT_PLTRELSZ: usize = 2;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
/// `R_X86_64_64`, `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`: each stores a symbol's address.
const STORES_ADDRESS: [u32; 3] = [1, 6, 7];

/// The start of `dl_phdr_info`. Only the loader makes one, and keeps the object loaded while it is borrowed.
#[repr(C)]
pub struct ElfObject {
    pub base: usize,
    path: *const c_char,
    segments: *const Elf_Phdr,
    segment_count: u16,
}

/// A word that holds the address of an imported function.
pub struct Import<'a> {
    pub name: &'a CStr,
    word: &'a AtomicUsize,
    object: &'a ElfObject,
}

/// Calls `visit` for each object in the limiter's own namespace.
pub fn each<F: FnMut(&ElfObject)>(mut visit: F) {
    unsafe extern "C" {
        fn dl_iterate_phdr(
            call: unsafe extern "C" fn(&ElfObject, usize, *mut c_void) -> c_int,
            with: *mut c_void,
        ) -> c_int;
    }
    unsafe extern "C" fn call<F: FnMut(&ElfObject)>(object: &ElfObject, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the closure below, which outlasts the walk.
        unsafe { (*visit.cast::<F>())(object) };
        0
    }
    // SAFETY: `call` gets the type of closure that it expects.
    unsafe { dl_iterate_phdr(call::<F>, (&raw mut visit).cast()) };
}

impl ElfObject {
    /// The name that it was built with, whatever its file is called.
    pub fn soname(&self) -> Option<&CStr> {
        self.string(self.dynamic(DT_SONAME)?)
    }

    /// Where its segments start and end.
    pub fn span(&self) -> core::ops::Range<usize> {
        let starts = self.segments(PT_LOAD).map(|segment| self.base + segment.p_vaddr);
        let ends = self.segments(PT_LOAD).map(|segment| self.base + segment.p_vaddr + segment.p_memsz);
        starts.min().unwrap_or(0)..ends.max().unwrap_or(0)
    }

    pub fn imports(&self) -> impl Iterator<Item = Import<'_>> {
        // The relative relocations come first. They name no symbol, and libcuda has very many.
        let data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(self.dynamic(DT_RELACOUNT).unwrap_or(0));
        let symbols = self.table(DT_SYMTAB);
        let all = data.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        all.filter(|entry| STORES_ADDRESS.contains(&entry.type_()) && entry.r_addend == 0).filter_map(move |entry| {
            let word = (self.base + entry.r_offset) as *mut usize;
            // SAFETY: the loader has used the same symbol and the same word.
            unsafe {
                let symbol = (symbols? as *const Elf_Sym).add((entry.r_info >> 32) as usize);
                let name = self.string((*symbol).st_name as usize)?;
                word.is_aligned().then(|| Import { name, word: AtomicUsize::from_ptr(word), object: self })
            }
        })
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &Elf_Phdr> {
        // SAFETY: the loader's own list.
        let all = unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) };
        all.iter().filter(move |segment| segment.p_type == kind)
    }

    fn dynamic(&self, tag: usize) -> Option<usize> {
        let segment = self.segments(PT_DYNAMIC).next()?;
        // SAFETY: a loaded segment, made of tags and their values.
        let entries: &[[usize; 2]] =
            unsafe { slice::from_raw_parts((self.base + segment.p_vaddr) as _, segment.p_memsz / 16) };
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

    fn relocations(&self, table: usize, size: usize) -> &[Elf_Rela] {
        let Some((table, size)) = self.table(table).zip(self.dynamic(size)) else { return &[] };
        // SAFETY: the loader has walked the same table.
        unsafe { slice::from_raw_parts(table as *const Elf_Rela, size / size_of::<Elf_Rela>()) }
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
        let ends = |segment: &Elf_Phdr| (base + segment.p_vaddr, base + segment.p_vaddr + segment.p_memsz);
        let mut writable = self.object.segments(PT_LOAD).filter(|segment| segment.p_flags & PF_W != 0).map(ends);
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
