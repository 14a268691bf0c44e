//! runc's command line, as the shim reads it. Arguments are parted by zero bytes.

#![no_main]

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpuslice_shim::command_line::{CommandLine, Verb};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|bytes: &[u8]| {
    let arguments: Vec<OsString> = bytes.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).into()).collect();
    if let Verb::Create { id, .. } | Verb::Delete { id } = CommandLine::parse(&arguments).verb {
        assert!(arguments.iter().any(|argument| argument.to_string_lossy() == id));
    }

    // A create that the shim misses would start with no limit, so no flag's value may hide one.
    let (value, word) = (arguments[0].as_os_str(), OsStr::new);
    let line = [word("--root"), value, word("--log"), value, word("create"), word("--bundle"), value, word("id")];
    let line = CommandLine::parse(&line.map(OsString::from));
    let bundle = if value.is_empty() { word(".") } else { value };
    assert_eq!(line.verb, Verb::Create { id: "id".into(), bundle: bundle.into(), other_config: false });
    assert_eq!(line.root, Some(value.into()));
});
