//! The little of runc's command line that the shim needs. The arguments themselves are passed on as they came.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// runc's and crun's.
const VERBS: [&str; 20] = [
    "checkpoint",
    "create",
    "delete",
    "events",
    "exec",
    "features",
    "help",
    "init",
    "kill",
    "list",
    "mounts",
    "pause",
    "ps",
    "restore",
    "resume",
    "run",
    "spec",
    "start",
    "state",
    "update",
];
const GLOBAL_FLAGS_WITH_VALUE: [&str; 7] =
    ["root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"];
const VERB_FLAGS_WITH_VALUE: [&str; 14] = [
    "bundle",
    "b",
    "config",
    "console-socket",
    "pidfd-socket",
    "pid-file",
    "preserve-fds",
    "image-path",
    "work-path",
    "manage-cgroups-mode",
    "empty-ns",
    "lsm-profile",
    "lsm-mount-context",
    "network-lock",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct CommandLine {
    pub root: Option<PathBuf>,
    pub log: Option<PathBuf>,
    pub json_log: bool,
    pub verb: Verb,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Verb {
    /// `create`, `run` or `restore`.
    Create {
        id: String,
        bundle: PathBuf,
        /// crun's `--config`: the container is made from a file that the hook would not see.
        other_config: bool,
    },
    Delete {
        id: String,
    },
    Kill {
        id: String,
        /// The signal is one that ends a program by default, and that engines send to stop one.
        stops: bool,
    },
    Pause {
        id: String,
    },
    Resume {
        id: String,
    },
    #[default]
    Other,
}

impl CommandLine {
    /// Never fails: what makes no sense is for the next runtime to refuse.
    pub fn parse(arguments: &[OsString]) -> Self {
        let mut line = Self::default();
        let mut rest = arguments.iter().map(OsString::as_os_str);
        let verb = loop {
            let Some(argument) = rest.next() else { return line };
            match flag(argument, &GLOBAL_FLAGS_WITH_VALUE, &mut rest) {
                Some(("root", value)) => line.root = value.map(PathBuf::from),
                Some(("log", value)) => line.log = value.and_then(log_file),
                Some(("log-format", value)) => line.json_log = value == Some("json".as_ref()),
                // Any other word is the value of a flag that is newer than this list, and must not hide a `create`.
                None if VERBS.iter().any(|verb| argument == *verb) => break argument,
                _ => {}
            }
        };

        if verb == "kill" {
            let mut words = rest.map(OsStr::to_string_lossy).filter(|word| !word.starts_with('-'));
            if let Some(id) = words.next() {
                line.verb = Verb::Kill { id: id.into(), stops: words.next().is_none_or(|signal| stops(&signal)) };
            }
            return line;
        }
        let creates = verb == "create" || verb == "run" || verb == "restore";
        if !creates && verb != "delete" && verb != "pause" && verb != "resume" {
            return line;
        }
        let (mut id, mut bundle, mut other_config) = (None, PathBuf::from("."), false);
        while let Some(argument) = rest.next() {
            if argument == "--" {
                id = rest.next().or(id);
                break;
            }
            match flag(argument, &VERB_FLAGS_WITH_VALUE, &mut rest) {
                Some(("bundle" | "b", Some(value))) if !value.is_empty() => bundle = value.into(),
                Some(("config" | "f", _)) => other_config = true,
                Some(("help" | "h", None)) => return line,
                // crun reads `-bFOLDER` as getopt does.
                Some((name, None)) if name.starts_with('b') && !argument.as_bytes().starts_with(b"--") => {
                    bundle = name[1..].into();
                }
                Some(_) => {}
                None => id = Some(argument),
            }
        }
        if let Some(id) = id.map(|id| id.to_string_lossy().into_owned()) {
            line.verb = match verb.to_str() {
                Some("delete") => Verb::Delete { id },
                Some("pause") => Verb::Pause { id },
                Some("resume") => Verb::Resume { id },
                _ => Verb::Create { id, bundle, other_config },
            };
        }
        line
    }
}

fn stops(signal: &str) -> bool {
    let signal = signal.to_ascii_uppercase();
    matches!(signal.trim_start_matches("SIG"), "HUP" | "INT" | "QUIT" | "KILL" | "TERM" | "1" | "2" | "3" | "9" | "15")
}

/// crun also takes `file:PATH`, and two kinds of log that are no files.
fn log_file(value: &OsStr) -> Option<PathBuf> {
    let text = value.as_bytes();
    let is_file = !text.starts_with(b"journald:") && !text.starts_with(b"syslog:");
    is_file.then(|| OsStr::from_bytes(text.strip_prefix(b"file:").unwrap_or(text)).into())
}

/// Reads `-name`, `--name`, `--name=value`, or `--name value` if the flag is one that takes a value.
fn flag<'a>(
    argument: &'a OsStr,
    with_value: &[&str],
    rest: &mut impl Iterator<Item = &'a OsStr>,
) -> Option<(&'a str, Option<&'a OsStr>)> {
    let text = argument.as_bytes().strip_prefix(b"-").filter(|text| !text.is_empty())?;
    let mut parts = text.strip_prefix(b"-").unwrap_or(text).splitn(2, |&byte| byte == b'=');
    let name = std::str::from_utf8(parts.next()?).unwrap_or_default();
    let value = parts.next().map(OsStr::from_bytes);
    Some((name, value.or_else(|| with_value.contains(&name).then(|| rest.next()).flatten())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> CommandLine {
        CommandLine::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    fn create(id: &str, bundle: &str) -> Verb {
        Verb::Create { id: id.into(), bundle: bundle.into(), other_config: false }
    }

    #[test]
    fn reads_what_containerd_sends() {
        let line = parse("--root /r --log /l --log-format json --systemd-cgroup create --bundle /b --pid-file /p one");
        let (root, log) = (Some("/r".into()), Some("/l".into()));
        assert_eq!(line, CommandLine { root, log, json_log: true, verb: create("one", "/b") });
    }

    #[test]
    fn only_a_log_that_is_a_file_is_written_to() {
        assert_eq!(parse("--log=file:/l create x").log, Some("/l".into()));
        assert_eq!(parse("--log journald:x create x").log, None);
    }

    #[test]
    fn every_spelling_of_the_bundle_is_found() {
        for line in ["run -b /b x", "run -b=/b x", "run -b/b x", "create -bundle /b x", "restore x --bundle=/b"] {
            assert_eq!(parse(line).verb, create("x", "/b"), "{line}");
        }
        assert_eq!(parse("run -d -- x").verb, create("x", "."));
    }

    #[test]
    fn a_value_that_looks_like_a_verb_is_not_one() {
        assert_eq!(parse("--root create state run").verb, Verb::Other);
        assert_eq!(parse("exec one run --bundle /b x").verb, Verb::Other);
        assert_eq!(parse("--log run create create").verb, create("create", "."));
    }

    #[test]
    fn an_unknown_flag_does_not_hide_a_create() {
        assert_eq!(parse("--new value create --newer value x").verb, create("x", "."));
    }

    #[test]
    fn a_kill_stops_a_container_unless_its_signal_is_for_something_else() {
        let lines = [("kill x", true), ("kill --all x 9", true), ("kill x sigterm", true), ("kill -a x WINCH", false)];
        for (line, stops) in lines {
            assert_eq!(parse(line).verb, Verb::Kill { id: "x".into(), stops }, "{line}");
        }
    }

    #[test]
    fn help_and_incomplete_calls_are_passed_on() {
        for line in ["create --help x", "create", "--version", "features", "--root", "delete", "pause", "pause -h x"] {
            assert_eq!(parse(line).verb, Verb::Other, "{line}");
        }
        assert_eq!(parse("--root /r pause x").verb, Verb::Pause { id: "x".into() });
        assert_eq!(parse("resume -- x").verb, Verb::Resume { id: "x".into() });
        assert_eq!(parse("delete -f x").verb, Verb::Delete { id: "x".into() });
    }
}
