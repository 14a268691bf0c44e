//! Reads and publishes a slice's loan. After the hook has made it, only the arbiter writes it.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use gpuslice_model::slice::Slice;
use gpuslice_model::{Context, Error, Result};
use gpuslice_region::swap::{Loan, loan};
use nix::libc;

use super::layout::Store;
use crate::disk;
use crate::futex::wake_limiters;

/// A loan that is open for writing. While it is, no tenant can take a lease on it.
pub struct LoanFile {
    path: PathBuf,
    file: File,
}

/// `None` if the slice has none, or has ruined it.
pub fn read(store: Store, slice: &Slice) -> Option<Loan> {
    // Without `O_NONBLOCK`, a tenant's lease on the file would hold the caller up.
    read_from(&OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(store.loan_path(slice)).ok()?)
}

/// Makes one that lends nothing.
pub(super) fn create(store: Store, slice: &Slice) -> Result<()> {
    disk::write(&store.loan_path(slice), &loan::create(&Loan::default()), 0o644)
}

impl LoanFile {
    pub fn open(store: Store, slice: &Slice) -> Result<Self> {
        let path = store.loan_path(slice);
        match OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&path) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(Error::unavailable(format!("a process of the container holds a lease on {}", path.display()))
                    .with_cure("end that process"))
            }
            file => Ok(Self { file: file.map_err(|error| disk::failure("open", &path, &error))?, path }),
        }
    }

    pub fn read(&self) -> Option<Loan> {
        read_from(&self.file)
    }

    /// Makes the file hold `loan`, and wakes the limiters if it did not.
    pub fn publish(&self, loan: &Loan) -> Result<()> {
        self.rewrite(loan).context(|| format!("cannot publish the loan {}", self.path.display()))
    }

    fn rewrite(&self, new: &Loan) -> io::Result<()> {
        let (file, mut bytes) = (&self.file, [0; loan::SIZE]);
        let whole = file.read_at(&mut bytes, 0)? == bytes.len();
        if whole && loan::parse(&bytes).as_ref() == Ok(new) {
            return Ok(());
        }
        match loan::publish(&bytes, new) {
            Ok(writes) if whole => writes.iter().try_for_each(|write| file.write_all_at(&write.bytes, write.offset))?,
            _ => file.write_all_at(&loan::create(new), 0)?,
        }
        Ok(wake_limiters(file)?)
    }
}

/// A copy is not made in one step, and the arbiter may publish twice meanwhile.
fn read_from(file: &File) -> Option<Loan> {
    const ATTEMPTS: usize = 4;
    let mut bytes = [0; loan::SIZE];
    (0..ATTEMPTS).find_map(|_| file.read_exact_at(&mut bytes, 0).ok().and_then(|()| loan::parse(&bytes).ok()))
}
