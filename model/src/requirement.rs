//! What an image demands of the host in `NVIDIA_REQUIRE_*`, in the language of NVIDIA's toolkit.
//!
//! Spaces part alternatives, and commas part the conditions of one: `cuda>=12.4 brand=tesla,driver>=535,driver<536`.

use std::cmp::Ordering;

use crate::request::Names;
use crate::text::excerpt;
use crate::{Error, Result};

const PREFIX: &str = "NVIDIA_REQUIRE_";
/// For Tegra, and in another language.
const JETPACK: &str = "NVIDIA_REQUIRE_JETPACK";
const DISABLE: &str = "NVIDIA_DISABLE_REQUIRE";

/// One card and its driver. What NVML does not tell meets any condition.
#[derive(Debug, Clone, Copy)]
pub struct Offer<'a> {
    pub driver: &'a str,
    pub cuda: Option<&'a str>,
    pub arch: Option<&'a str>,
    pub brand: Option<&'a str>,
}

pub fn check(variables: &Names, offer: Offer) -> Result<()> {
    let is_on = |text: &String| !["", "0", "f", "false", "no", "off"].contains(&&*bare(text).to_lowercase());
    if variables.get(DISABLE).is_some_and(is_on) {
        return Ok(());
    }
    for (name, text) in variables.iter().filter(|(name, _)| name.starts_with(PREFIX) && !name.starts_with(JETPACK)) {
        let (name, shown) = (excerpt(name), excerpt(text));
        match offer.meets(bare(text)) {
            Some(true) => {}
            Some(false) => {
                return Err(Error::refused(format!("{name} asks for \"{shown}\", and this host has {offer}"))
                    .with_cure(format!("use an image for this driver and card, or set {DISABLE}=1")));
            }
            None => {
                return Err(Error::refused(format!("{name} is \"{shown}\", which is no requirement"))
                    .with_cure(format!("compare cuda, driver, arch or brand, as in cuda>=12.4, or set {DISABLE}=1")));
            }
        }
    }
    Ok(())
}

fn bare(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}

impl Offer<'_> {
    /// `None` if a condition that had to be read makes no sense.
    fn meets(&self, text: &str) -> Option<bool> {
        for alternative in text.split_whitespace() {
            let mut outcomes = alternative.split(',').filter(|text| !text.is_empty()).map(|text| self.holds(text));
            if outcomes.find(|&outcome| outcome != Some(true)).unwrap_or(Some(true))? {
                return Some(true);
            }
        }
        Some(text.trim().is_empty())
    }

    fn holds(&self, condition: &str) -> Option<bool> {
        let is_sign = |c: char| "<>=!".contains(c);
        let (name, rest) = condition.split_at(condition.find(is_sign)?);
        let (sign, wanted) = rest.split_at(rest.find(|c| !is_sign(c))?);
        let accepts = match sign {
            "=" | "==" => Ordering::is_eq,
            "!=" => Ordering::is_ne,
            "<" => Ordering::is_lt,
            "<=" => Ordering::is_le,
            ">" => Ordering::is_gt,
            ">=" => Ordering::is_ge,
            _ => return None,
        };
        let had = match &*name.to_lowercase() {
            "cuda" => self.cuda,
            "driver" => Some(self.driver),
            "arch" => self.arch,
            "brand" if !sign.contains(['<', '>']) => {
                return Some(self.brand.is_none_or(|had| accepts(had.to_lowercase().cmp(&wanted.to_lowercase()))));
            }
            _ => return None,
        };
        let wanted = version(wanted)?;
        Some(had.and_then(version).is_none_or(|had| accepts(had.cmp(&wanted))))
    }
}

impl std::fmt::Display for Offer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "driver={}", self.driver)?;
        let others = [("cuda", self.cuda), ("arch", self.arch), ("brand", self.brand)];
        others.iter().try_for_each(|(name, had)| had.map_or(Ok(()), |had| write!(f, ", {name}={}", excerpt(had))))
    }
}

/// A version's numbers, which compare as versions do: `12.0` is `12`.
pub fn version(text: &str) -> Option<Vec<u32>> {
    let mut numbers = text.split('.').map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>()?;
    while numbers.pop_if(|number| *number == 0).is_some() {}
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFER: Offer = Offer { driver: "535.104.05", cuda: Some("12.2"), arch: Some("9.0"), brand: Some("Nvidia") };

    #[test]
    fn one_alternative_must_hold_in_all_its_conditions() {
        let image = "cuda>=13.0 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=535,driver<536";
        for text in ["", "cuda>=12.2", "cuda=12.2.0", "cuda<12.10", "ARCH>8.9,", "brand!=geforce", image] {
            assert_eq!(OFFER.meets(text), Some(true), "{text}");
        }
        for text in ["cuda>12.2", "driver=535", "cuda>=12,arch<9", "brand=tesla driver>=550"] {
            assert_eq!(OFFER.meets(text), Some(false), "{text}");
        }
        for text in ["cuda", "cuda>=", "cuda=>12", "cuda>=x", "brand>a", "color=red", ">=1"] {
            assert_eq!(OFFER.meets(text), None, "{text}");
        }
        assert_eq!(Offer { brand: Some("GeForce"), ..OFFER }.meets(image), Some(false));
        assert_eq!(Offer { brand: None, ..OFFER }.meets(image), Some(true));
    }

    #[test]
    fn the_check_is_off_only_when_the_switch_says_so() {
        let passes = |name: &str, switch: &str| {
            check(&Names::from([(name.into(), "cuda>=99".into()), (DISABLE.into(), switch.into())]), OFFER).is_ok()
        };
        assert!(["1", "true", "\"True\""].iter().all(|switch| passes("NVIDIA_REQUIRE_CUDA", switch)));
        assert!(!["", "0", "False"].iter().any(|switch| passes("NVIDIA_REQUIRE_OTHER", switch)));
        assert!(passes("NVIDIA_REQUIRE_JETPACK_HOST_MOUNTS", ""));
    }
}
