//! A card's identity.

use core::fmt;
use core::str::FromStr;

/// A GPU's UUID, spelled `GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuUuid(pub [u8; 16]);

/// The text is not a whole GPU UUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadUuid;

impl fmt::Display for BadUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("not a GPU UUID: expected GPU- and 32 hexadecimal digits")
    }
}

impl core::error::Error for BadUuid {}

impl fmt::Display for GpuUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        for (place, byte) in self.0.iter().enumerate() {
            let dash = if matches!(place, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for GpuUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for GpuUuid {
    type Err = BadUuid;

    fn from_str(text: &str) -> Result<Self, BadUuid> {
        let digits = text.strip_prefix("GPU-").ok_or(BadUuid)?.chars().filter(|&c| c != '-');
        if digits.clone().count() != 32 {
            return Err(BadUuid);
        }
        let mut value = 0u128;
        for digit in digits {
            value = value << 4 | u128::from(digit.to_digit(16).ok_or(BadUuid)?);
        }
        Ok(Self(value.to_be_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_back_what_it_prints() {
        let text = "GPU-0a1b2c3d-4e5f-6071-8293-a4b5c6d7e8f9";
        assert_eq!(text.parse::<GpuUuid>().unwrap().to_string(), text);
    }

    #[test]
    fn refuses_prefixes_and_other_kinds_of_device() {
        for text in ["GPU-0a1b2c3d", "MIG-0a1b2c3d-4e5f-6071-8293-a4b5c6d7e8f9", "GPU-ga1b2c3d4e5f60718293a4b5c6d7e8f9"]
        {
            assert_eq!(text.parse::<GpuUuid>(), Err(BadUuid), "{text}");
        }
    }
}
