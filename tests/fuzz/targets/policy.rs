//! A policy file with any content: it is refused, or it gives a policy that can be written and read back.

#![no_main]

use gpuslice_region::{Policy, policy_file};
use libfuzzer_sys::fuzz_target;

/// In words, as in the table at the top of `policy_file.rs`.
const FIRST_BUFFER: std::ops::Range<usize> = 8..264;

fn check(file: &[u8]) {
    if let Ok(policy) = policy_file::parse(file) {
        assert_eq!(policy_file::parse(&policy_file::create(&policy).unwrap()).as_ref(), Ok(&policy));
        let mut file = file.to_vec();
        file.resize(policy_file::SIZE, 0);
        for write in policy_file::publish(&file, &policy).unwrap() {
            file[write.offset as usize..][..write.bytes.len()].copy_from_slice(&write.bytes);
        }
        assert_eq!(policy_file::parse(&file), Ok(policy));
    }
}

fuzz_target!(|bytes: &[u8]| {
    check(bytes);

    // No fuzzer guesses a checksum, so the same bytes are also tried as a buffer that has the right one.
    let mut file = policy_file::create(&Policy::default()).unwrap();
    let (sum, buffer) = file.as_chunks_mut::<8>().0[FIRST_BUFFER].split_first_mut().unwrap();
    buffer.as_flattened_mut().iter_mut().zip(bytes).for_each(|(byte, new)| *byte = *new);
    let words = buffer.iter().map(|word| u64::from_le_bytes(*word));
    *sum = words.fold(0xcbf2_9ce4_8422_2325u64, |sum, word| (sum ^ word).wrapping_mul(0x0100_0000_01b3)).to_le_bytes();
    check(&file);
});
