use gpuslice_region::{GpuPolicy, Policy, Words, policy_file};

use crate::explorer::{Memory, Process, Race};

/// The policy with this sequence number. It differs from every other in words that lie apart.
fn policy(sequence: u64) -> Policy {
    let gpu = GpuPolicy { memory_limit: Some(sequence + 1), ..GpuPolicy::default() };
    Policy { gpus: vec![gpu], log_file: Some(sequence.to_string()), ..Policy::default() }
}

/// The words that change as the host publishes policies 1 and 2, in order. `pwrite` is not atomic.
fn stores(mut file: Vec<u8>) -> Vec<(usize, u64)> {
    let mut stores = Vec::new();
    for sequence in 1..=2 {
        for write in policy_file::publish(&file, &policy(sequence)).unwrap() {
            for (index, new) in (usize::try_from(write.offset / 8).unwrap()..).zip(write.bytes.as_chunks::<8>().0) {
                if std::mem::replace(&mut file.as_chunks_mut().0[index], *new) != *new {
                    stores.push((index, u64::from_le_bytes(*new)));
                }
            }
        }
    }
    stores
}

#[test]
fn a_reader_gets_one_whole_policy_while_two_are_published_and_wherever_the_host_dies() {
    let file = policy_file::create(&policy(0)).unwrap();
    let stores = stores(file.clone());
    let host = |process: &Process| {
        stores.iter().for_each(|&(index, word)| process.store(index, word));
        true
    };
    let reader = |process: &Process| {
        let published = policy_file::sequence(&process);
        let (sequence, read) = policy_file::read(&process).unwrap();
        assert_eq!(read, policy(sequence));
        assert!(sequence >= published);
        true
    };
    // A host that is dead looks to the reader like one that has stopped, and every step tries that.
    Race { memory: Memory::of(&file), programs: &[&host, &reader], mortal: &[], bury: |_, _| () }.explore(|_| ());
}
