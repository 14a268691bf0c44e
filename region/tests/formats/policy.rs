use gpuslice_region::policy_file::{self, Error};
use gpuslice_region::{GpuPolicy, GpuUuid, LogLevel, MAX_GPUS, MAX_LOG_PATH, Policy, Window};

use crate::{file, words_of};

const WORDS: usize = 520;
const VERSION_1: [(usize, u64); 17] = [
    (0, u64::from_le_bytes(*b"gsPOLICY")),
    (1, 1),
    (8, 0xf992_55dd_65ff_55d4),
    (9, 3),
    (10, 2),
    (11, 2),
    (12, 8),
    (16, u64::from_le_bytes(*b"01234567")),
    (17, u64::from_le_bytes(*b"89abcdef")),
    (18, 5),
    (19, 4 << 30),
    (20, 90),
    (21, 25),
    (22, 4000),
    (23, 60),
    (27, u64::MAX),
    (144, u64::from_le_bytes(*b"/tmp/log")),
];

fn sample() -> Policy {
    let limited = GpuPolicy {
        lending: None,
        uuid: GpuUuid(*b"0123456789abcdef"),
        nvml_index: 5,
        memory_limit: Some(4 << 30),
        window: Some(Window { start_percent: 90, length_percent: 25 }),
        neighbours_percent: Some(60),
        time_slice_us: Some(4000),
    };
    Policy {
        gpus: vec![limited, GpuPolicy::default()],
        log_level: LogLevel::Info,
        log_file: Some("/tmp/log".into()),
        allow_unknown_requests: false,
        allow_denied_controls: true,
    }
}

fn read_back(policy: &Policy) -> Result<Policy, Error> {
    policy_file::parse(&policy_file::create(policy)?)
}

#[test]
fn version_1_is_read_and_written_as_it_was_released() {
    assert_eq!(policy_file::parse(&file(WORDS, &VERSION_1)), Ok(sample()));
    let written = policy_file::create(&sample()).unwrap();
    assert_eq!((written.len(), words_of(&written)), (WORDS * 8, VERSION_1.into()));
}

#[test]
fn the_smallest_and_the_largest_are_read_back() {
    let gpu = GpuPolicy { memory_limit: Some(0), ..sample().gpus[0] };
    let largest = Policy { gpus: vec![gpu; MAX_GPUS], log_file: Some("é".repeat(MAX_LOG_PATH / 2)), ..sample() };
    for policy in [Policy::default(), Policy { allow_unknown_requests: true, ..largest }] {
        assert_eq!(read_back(&policy), Ok(policy));
    }
}

#[test]
fn one_that_is_too_large_is_not_written() {
    let gpus = vec![GpuPolicy::default(); MAX_GPUS + 1];
    assert_eq!(read_back(&Policy { gpus, ..sample() }), Err(Error::TooManyGpus));
    let log_file = Some("x".repeat(MAX_LOG_PATH + 1));
    assert_eq!(read_back(&Policy { log_file, ..sample() }), Err(Error::LogPathTooLong));
}

#[test]
fn a_log_path_that_could_not_have_been_written_is_not_read() {
    let with_length = |length| {
        let mut bytes = file(WORDS, &[&VERSION_1[..], &[(12, length)]].concat());
        let words = bytes.as_chunks_mut().0;
        let add = |sum: u64, word: &[u8; 8]| (sum ^ u64::from_le_bytes(*word)).wrapping_mul(0x0100_0000_01b3);
        words[8] = words[9..264].iter().fold(0xcbf2_9ce4_8422_2325, add).to_le_bytes();
        policy_file::parse(&bytes).map(drop)
    };
    assert_eq!([with_length(512), with_length(513)], [Ok(()), Err(Error::Damaged)]);
}

#[test]
fn a_window_of_the_whole_period_is_no_cap() {
    let mut policy = sample();
    policy.gpus[0].window = Some(Window { start_percent: 0, length_percent: 100 });
    assert_eq!(read_back(&policy).unwrap().gpus[0].window, None);
}

#[test]
fn damage_to_any_byte_of_the_current_buffer_is_noticed() {
    for byte in (0..8).chain(8 * 8..264 * 8) {
        let mut bytes = file(WORDS, &VERSION_1);
        bytes[byte] ^= 1 << (byte % 7);
        assert_eq!(policy_file::parse(&bytes), Err(Error::Damaged), "byte {byte}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_damaged() {
    for words in [0, 2, 9, 144] {
        assert_eq!(policy_file::parse(&file(WORDS, &VERSION_1)[..words * 8]), Err(Error::Damaged), "{words}");
    }
}

#[test]
fn a_later_version_is_neither_read_nor_overwritten() {
    let later = file(WORDS, &[&VERSION_1[..], &[(1, 99)]].concat());
    assert_eq!(policy_file::parse(&later), Err(Error::Version(99)));
    assert_eq!(policy_file::publish(&later, &sample()), Err(Error::Version(99)));
}

#[test]
fn a_new_policy_takes_effect_with_its_last_write() {
    let mut bytes = file(WORDS, &VERSION_1);
    for [old, new] in [[sample(), Policy::default()], [Policy::default(), sample()]] {
        for write in policy_file::publish(&bytes, &new).unwrap() {
            assert_eq!(policy_file::parse(&bytes).as_ref(), Ok(&old));
            bytes[write.offset.try_into().unwrap()..][..write.bytes.len()].copy_from_slice(&write.bytes);
        }
        assert_eq!(policy_file::parse(&bytes), Ok(new));
    }
}
