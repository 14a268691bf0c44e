//! Names that are nearly ours. Whoever wrote one meant a limit, and would get none.

use strsim::{jaro_winkler, osa_distance};

use super::keys::{ANNOTATION_PREFIX, KEYS, Names, bad_value, variable_of};
use crate::Result;

const STEM: &str = "gpuslice";
/// What follows `GPUSLICE_` in our variables that are no key of a request. `gpuslice run` passes on all of its own.
const OTHER_VARIABLES: [&str; 4] = ["log_level", "log_file", "config", "serve_options"];
/// The similarity from which a name is worth suggesting, and that from which it can hardly mean anything else.
const SIMILAR: f64 = 0.7;
const ALIKE: f64 = 0.88;

/// Refuses the first annotation that is nearly ours. [`super::Request::from_annotations`] judges those under our prefix.
pub fn check_annotations(annotations: &Names) -> Result<()> {
    for (name, text) in annotations.iter().filter(|(name, _)| !name.starts_with(ANNOTATION_PREFIX)) {
        let Some(rest) = after_stem(name, &KEYS) else { continue };
        let key = name.split_once('/').map_or(rest.as_str(), |(_, key)| key);
        let (key, container) = key.split_at(key.find('.').unwrap_or(key.len()));
        let cure = match nearest(key, &KEYS, SIMILAR) {
            Some(key) => format!("write {ANNOTATION_PREFIX}{key}{}", crate::text::excerpt(container)),
            None => format!("write {ANNOTATION_PREFIX} and one of {}", KEYS.join(", ")),
        };
        return Err(bad_value(name, text, &format!("gpuslice reads no such annotation; {cure}")));
    }
    Ok(())
}

/// Refuses the first variable that is nearly ours.
pub fn check_variables(variables: &Names) -> Result<()> {
    let known = [&KEYS[..], &OTHER_VARIABLES].concat();
    let is_ours = |name: &str| name.starts_with("GPUSLICE_TEST_") || known.iter().any(|key| variable_of(key) == name);
    for (name, text) in variables {
        let Some(rest) = after_stem(name, &known).filter(|rest| !is_ours(name) && !is_of_a_service(rest)) else {
            continue;
        };
        let cure = match nearest(&rest, &known, SIMILAR) {
            Some(key) => format!("write {}, or unset it", variable_of(key)),
            None => format!("unset it, or write one of {}", KEYS.map(variable_of).join(", ")),
        };
        return Err(bad_value(name, text, &format!("gpuslice reads no such variable; {cure}")));
    }
    Ok(())
}

/// The key that a misspelt one most likely means.
pub(super) fn nearest_key(written: &str) -> Option<&'static str> {
    nearest(written, &KEYS, SIMILAR)
}

/// What follows our name in one that is meant as ours, in lower case and with `_` between its words.
///
/// With `gpuslice` as a word of its own, any name is. With `GPU_SLICE` or a typo, a key must follow, since other
/// programs speak of slices of GPUs too.
fn after_stem(name: &str, keys: &[&'static str]) -> Option<String> {
    // Most names end here, and a long one costs no more than a short one.
    let name: String = name.chars().take(128).map(|character| character.to_ascii_lowercase()).collect();
    let name = ["dev.", "io."].iter().find_map(|domain| name.strip_prefix(domain)).unwrap_or(&name).trim_start();
    if !name.starts_with('g') {
        return None;
    }
    let words = |text: &str| {
        let words = text.split(|character: char| !character.is_ascii_alphanumeric());
        words.filter(|word| !matches!(*word, "" | "dev" | "io")).collect::<Vec<_>>().join("_")
    };
    if let Some(rest) = name.strip_prefix(STEM).filter(|rest| rest.starts_with(['_', '-', '.', '/'])) {
        return Some(words(rest));
    }
    let splits = (STEM.len() - 1..=STEM.len() + 2).filter_map(|at| name.split_at_checked(at));
    let near = splits.filter(|(stem, _)| osa_distance(&stem.replace(['_', '-', '.'], ""), STEM) <= 1);
    near.map(|(_, rest)| words(rest)).find(|rest| nearest(rest, keys, ALIKE).is_some())
}

/// Kubernetes gives each container `NAME_SERVICE_HOST`, `NAME_PORT_80_TCP` and the like for each Service beside it.
fn is_of_a_service(rest: &str) -> bool {
    let words: Vec<&str> = rest.split('_').collect();
    words.contains(&"port") || words.ends_with(&["service", "host"])
}

/// The key most like the whole text or one of its words, as in `GPU_MEMORY_LIMIT`.
fn nearest(written: &str, keys: &[&'static str], least: f64) -> Option<&'static str> {
    let written: String = written.chars().take(128).map(|character| character.to_ascii_lowercase()).collect();
    // As in Docker's `--memory-reservation`, which is no limit.
    if keys.contains(&"reserve") && written.contains("reserv") && least < ALIKE {
        return Some("reserve");
    }
    let parts = || written.split(['_', '-']).chain([written.as_str()]);
    let likeness = |key| parts().map(|part| jaro_winkler(part, key)).fold(0.0, f64::max);
    let scored = keys.iter().map(|&key| (likeness(key), key)).filter(|(likeness, _)| *likeness >= least);
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::names;

    #[test]
    fn a_variable_that_is_nearly_ours_is_given_its_right_name() {
        for (name, right) in [
            ("GPUSLICE_MEM", "GPUSLICE_MEMORY"),
            ("GPUSLICE_MEMORY_LIMIT", "GPUSLICE_MEMORY"),
            ("GPUSLICE_GPU_MEMORY", "GPUSLICE_MEMORY"),
            ("GPUSLICE_MEMORY ", "GPUSLICE_MEMORY"),
            (" GPUSLICE_MEMORY", "GPUSLICE_MEMORY"),
            ("gpuslice_memory", "GPUSLICE_MEMORY"),
            ("GPUSLICEMEMORY", "GPUSLICE_MEMORY"),
            ("gpuslice.dev/memory", "GPUSLICE_MEMORY"),
            ("GPU_SLICE_MEM", "GPUSLICE_MEMORY"),
            ("GPUSLCIE_COMPUTE", "GPUSLICE_COMPUTE"),
            ("GPUSLICES_DEVICE", "GPUSLICE_DEVICES"),
            ("GPUSLICE_RESERVED", "GPUSLICE_RESERVE"),
            ("GPUSLICE_MEMORY_RESERVATION", "GPUSLICE_RESERVE"),
            ("GPUSLICE_LOGLEVEL", "GPUSLICE_LOG_LEVEL"),
            ("GPUSLICE_XYZ", "one of GPUSLICE_MEMORY, GPUSLICE_RESERVE"),
        ] {
            let message = check_variables(&names(&[(name, "4g")])).expect_err(name).to_string();
            assert!(message.contains(&format!("write {right}")), "{message}");
        }
    }

    #[test]
    fn variables_that_are_rightly_there_pass() {
        let rightly = "GPUSLICE_MEMORY GPUSLICE_CONFIG GPUSLICE_LOG_FILE GPUSLICE_TEST_BIN GPUSLICE_SERVICE_HOST \
            GPUSLICE_PORT GPUSLICE_METRICS_SERVICE_PORT_METRICS GPUSLICE_METRICS_PORT_9410_TCP_ADDR GPU_SLICES \
            GPU_SLICE_SIZE CPU_SLICE_COUNT GPU_MEMORY GPUSLICE Gééééééé";
        for name in rightly.split_whitespace() {
            assert_eq!(check_variables(&names(&[(name, "1")])), Ok(()));
        }
    }

    #[test]
    fn an_annotation_that_is_nearly_ours_is_given_its_right_name() {
        for (name, right) in [
            ("gpuslice.io/memory", "gpuslice.dev/memory"),
            ("gpuslice.com/mem.app", "gpuslice.dev/memory.app"),
            ("GPUSlice.dev/Compute", "gpuslice.dev/compute"),
            ("gpu-slice.dev/memory", "gpuslice.dev/memory"),
            ("gpuslcie.dev/weight", "gpuslice.dev/weight"),
            ("gpuslice/memory", "gpuslice.dev/memory"),
            ("gpuslice.dev.memory", "gpuslice.dev/memory"),
            ("dev.gpuslice.memory", "gpuslice.dev/memory"),
            ("GPUSLICE_MEMORY", "gpuslice.dev/memory"),
        ] {
            let message = check_annotations(&names(&[(name, "4g")])).expect_err(name).to_string();
            assert!(message.ends_with(&format!("write {right}")), "{message}");
        }
        let others = [("gpuslice.dev/memory", "1"), ("gpu-memory", "1"), ("example.com/gpuslice", "1")];
        assert_eq!(check_annotations(&names(&others)), Ok(()));
    }
}
