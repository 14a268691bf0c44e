//! The parts of the driver that an image asks for in `NVIDIA_DRIVER_CAPABILITIES`.

use serde::{Deserialize, Serialize};

use crate::request::Names;
use crate::text::excerpt;
use crate::{Error, Result};

pub const VARIABLE: &str = "NVIDIA_DRIVER_CAPABILITIES";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Capability {
    /// Compute, video and utility, which every container gets.
    #[default]
    Base,
    Graphics,
    Ngx,
}

/// The toolkit's names. `compat32` gives nothing, since a 32-bit program cannot load the limiter.
const NAMES: [(&str, &[Capability]); 9] = [
    ("compute", &[]),
    ("utility", &[]),
    ("video", &[]),
    ("graphics", &[Capability::Graphics]),
    ("display", &[Capability::Graphics]),
    ("ngx", &[Capability::Ngx]),
    ("compat32", &[]),
    ("all", &[Capability::Graphics, Capability::Ngx]),
    ("none", &[]),
];

impl Capability {
    pub fn is_asked(self, variables: &Names) -> bool {
        self == Self::Base || words(variables).filter_map(meaning).any(|meant| meant.contains(&self))
    }
}

/// Refuses a name that stands for nothing, as the toolkit does: the program would only say that it finds no driver.
pub fn check(variables: &Names) -> Result<()> {
    let Some(word) = words(variables).find(|word| meaning(word).is_none()) else { return Ok(()) };
    Err(Error::refused(format!("{VARIABLE} has \"{}\", which is no capability", excerpt(word)))
        .with_cure(format!("write some of {}", NAMES.map(|(name, _)| name).join(", "))))
}

fn words(variables: &Names) -> impl Iterator<Item = &str> {
    let text = variables.get(VARIABLE).map_or("", String::as_str);
    text.split(|c: char| c.is_whitespace() || ",\"'".contains(c)).filter(|word| !word.is_empty())
}

fn meaning(word: &str) -> Option<&'static [Capability]> {
    NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|&(_, meant)| meant)
}

#[cfg(test)]
mod tests {
    use super::Capability::*;
    use super::*;

    fn asked(text: &str) -> Result<[bool; 3]> {
        let variables = Names::from([(VARIABLE.into(), text.into())]);
        check(&variables).map(|()| [Base, Graphics, Ngx].map(|capability| capability.is_asked(&variables)))
    }

    #[test]
    fn names_add_to_the_base_however_they_are_typed() {
        for text in ["", "none", "utility", "compute,video,compat32"] {
            assert_eq!(asked(text), Ok([true, false, false]), "{text}");
        }
        for text in ["graphics", "display,", "\"compute, Graphics\"\r"] {
            assert_eq!(asked(text), Ok([true, true, false]), "{text}");
        }
        assert_eq!(asked("compute,all"), Ok([true; 3]));
        assert!(asked("compute,grahpics").unwrap_err().to_string().contains("\"grahpics\""));
    }
}
