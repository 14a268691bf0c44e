//! Sizes, shares, caps and times, in gpuslice's own spelling and in other tools'.

#![no_main]

use gpuslice_bundle::foreign;
use gpuslice_model::request::{KEYS, Memory, Names, Request, size};
use gpuslice_model::units::Bytes;
use libfuzzer_sys::fuzz_target;

const CARD: Bytes = Bytes::gib(80);
const FOREIGN: [&str; 6] = [
    "CUDA_DEVICE_MEMORY_LIMIT",
    "CUDA_DEVICE_MEMORY_LIMIT_1",
    "CUDA_DEVICE_SM_LIMIT",
    "GPU_PORTION",
    "gpu-memory",
    "gpu-fraction",
];

fn check(request: gpuslice_model::Result<Request>) {
    match request {
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        Ok(request) => {
            assert!(request.compute_at(0).is_none_or(|cap| (1..100).contains(&cap.0)));
            assert!(request.weight.is_none_or(|weight| (1..=1000).contains(&weight)));
            match request.memory_at(0) {
                Some(Memory::Size(size)) => assert_ne!(size, Bytes(0)),
                Some(part @ Memory::Part(..)) => assert!(part.on(CARD) <= Some(CARD)),
                _ => {}
            }
        }
    }
}

fuzz_target!(|text: &str| {
    if let Ok(bytes) = size(text) {
        // A number of more than 18 digits may be refused.
        assert!(bytes.0 >= 10u64.pow(18) || size(&format!("{}b", bytes.0)) == Ok(bytes));
        assert!(!bytes.to_string().is_empty());
    }
    for key in KEYS {
        let mut request = Request::default();
        check(request.set(key, key, text).map(|()| request));
    }
    let names = |name: &str| Names::from([(name.into(), text.into())]);
    for name in FOREIGN {
        check(foreign::from_variables(&names(name)));
        check(foreign::from_annotations(&names(name), None));
    }
});
