use std::fs;

use gpuslice_model::find::find;
use gpuslice_model::slice::Slice;
use gpuslice_model::units::{Bytes, Percent};
use gpuslice_region::{Policy, policy_file};

use super::layout::RECORD;
use super::*;
use crate::{disk, process};

/// A slice that this process holds.
fn slice(card: u8, gib: u64) -> Slice {
    let mut slice = gpuslice_model::testing::slice(card, gib);
    slice.members[0].holder = process::this().unwrap();
    slice
}

fn save(store: Store, slice: &Slice) {
    store.transact(|transaction| transaction.save(slice.clone())).unwrap();
}

fn policy(store: Store, slice: &Slice) -> Policy {
    policy_file::parse(&fs::read(store.policy_path(slice, &slice.members[0])).unwrap()).unwrap()
}

#[test]
fn a_departure_repacks_the_neighbours_windows() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::new(folder.path());
    let mut slices = [slice(0, 1), slice(0, 1)];
    for slice in &mut slices {
        slice.gpus[0].compute = Some(Percent(40));
        save(store, slice);
    }
    let start = || policy(store, &slices[1]).gpus[0].window.unwrap().start_percent;
    assert_eq!(start(), 40);

    let first = &slices[0].members[0];
    store
        .transact(|transaction| {
            transaction.drop_members(|member| member == first);
            Ok(())
        })
        .unwrap();

    assert_eq!(start(), 0);
    assert!(!store.folder(&slices[0]).exists());
}

#[test]
fn a_reader_publishes_what_a_writer_died_before_publishing() {
    let folder = tempfile::tempdir().unwrap();
    let (store, mut slice) = (Store::new(folder.path()), slice(0, 1));
    save(store, &slice);
    slice.gpus[0].memory = Some(Bytes::gib(2));
    fs::write(store.dirty_path(), "").unwrap();
    disk::write_json(&store.folder(&slice).join(RECORD), &slice).unwrap();

    store.slices().unwrap();

    assert_eq!(policy(store, &slice).gpus[0].memory_limit, Some(2 << 30));
    assert!(!store.dirty_path().exists());
}

#[test]
fn a_damaged_record_is_cleared_away_and_a_newer_one_is_left() {
    let folder = tempfile::tempdir().unwrap();
    let (store, damaged, newer) = (Store::new(folder.path()), slice(0, 1), slice(0, 1));
    save(store, &damaged);
    save(store, &newer);

    fs::write(store.folder(&damaged).join(RECORD), "{\"vers").unwrap();
    assert_eq!(store.slices().unwrap(), std::slice::from_ref(&newer));
    assert!(!store.folder(&damaged).exists());

    fs::write(store.folder(&newer).join(RECORD), "{\"version\": 2}").unwrap();
    assert!(store.slices().unwrap_err().to_string().contains("version 2"));
    assert!(store.folder(&newer).exists());
}

#[test]
fn a_whole_id_beats_the_start_of_another_and_a_shared_start_names_neither() {
    let slices = ["job", "job1", "job2"].map(|id| Slice { id: id.into(), ..slice(0, 1) });
    assert_eq!(find(&slices, "job").unwrap().id, "job");
    assert_eq!(find(&slices, &slices[2].key).unwrap().id, "job2");
    assert!(find(&slices, "jo").unwrap_err().to_string().contains(&slices[1].key));
    assert!(find(&slices, "").is_err());
}
