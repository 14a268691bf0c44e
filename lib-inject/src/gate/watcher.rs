//! Feeding the card's samples to the slice's meter. Whichever process finds a reading due takes it for all.

use alloc::vec::Vec;

use gpuslice_region::{GpuPolicy, LogLevel};

use super::context::Place;
use super::meter::{Meter, Owner, Sample};
use super::{cap, share};
use crate::account::Account;
use crate::driver::{Failure, SampleLayout, UtilisationSample};
use crate::sys;

/// The kernel gives the host's PID namespace this inode.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;

#[derive(Default)]
pub struct Watcher {
    layout: Option<SampleLayout>,
    warned: bool,
}

impl Watcher {
    /// The card's meter for these limits, after a reading if one is due.
    pub fn meter(&mut self, account: &Account, place: Place, limits: &GpuPolicy) -> Meter {
        let cap = cap(limits);
        let (ledger, gpu, now) = (&account.slice.ledger, place.gpu, sys::now());
        let stored = Meter::from_words(ledger.meter(gpu));
        let mut meter = stored;
        meter.set_cap(cap);
        let due = ledger.next_reading(gpu);
        if cap < 1.0 && now >= due && ledger.claim_reading(gpu, due, now + meter.reading_interval_ns()) {
            account.sweep(gpu);
            match self.samples(account, place) {
                Ok(samples) => meter.read(&samples, limits.neighbours_percent.map(share), now),
                Err(failure) => {
                    meter.fail();
                    if !core::mem::replace(&mut self.warned, true) {
                        let message = format_args!("no utilisation samples ({failure}); the cap is a fixed window");
                        account.slice.log(LogLevel::Info, message);
                    }
                }
            }
        }
        if meter != stored {
            ledger.set_meter(gpu, meter.to_words(), meter.utilisation(now));
        }
        meter
    }

    fn samples(&mut self, account: &Account, place: Place) -> Result<Vec<Sample>, Failure> {
        let subdevice = place.subdevice()?;
        let ask = |layout| place.link.samples(subdevice, layout).map(|samples| (layout, samples));
        let [newest, older @ ..] = SampleLayout::ALL;
        let (layout, samples) = match self.layout {
            Some(layout) => ask(layout),
            None => older.into_iter().fold(ask(newest), |found, layout| found.or_else(|_| ask(layout))),
        }?;
        self.layout = Some(layout);

        let owners: Vec<_> = account.slice.ledger.context_owners(place.gpu).collect();
        let on_host = account.pid_namespace == HOST_PID_NAMESPACE;
        // Another container of the pod has PIDs that mean nothing here.
        let one_namespace = owners.iter().all(|&(_, namespace)| namespace == account.pid_namespace);
        let known = one_namespace && (on_host || layout.translates_pids());
        let owner = |sample: &UtilisationSample| match owners.iter().any(|&(pid, _)| pid == u64::from(sample.pid)) {
            _ if !known => Owner::Unknown,
            true if on_host || !sample.host_pid => Owner::ThisSlice,
            _ => Owner::NotThisSlice,
        };
        let convert = |sample: &UtilisationSample| Sample {
            time: sample.time,
            busy: f64::from(sample.busy.min(10_000)) / 1e4,
            owner: owner(sample),
        };
        Ok(samples.iter().map(convert).collect())
    }
}
