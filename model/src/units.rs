//! Quantities and identifiers that must not be mixed up.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};

use gpuslice_region::GpuUuid;
use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// The host's number for a card, as `nvidia-smi` prints it.
    NvmlIndex(u32)
}
number! {
    /// The N of a card's `/dev/nvidiaN`, which need not be its NVML index.
    Minor(u32)
}
number! {
    /// A card's number in one container's CUDA calls.
    CudaOrdinal(usize)
}
number! {
    /// A process's number on the host.
    HostPid(u32)
}
number! {
    /// A process's number in its container.
    ContainerPid(u32)
}
number! {
    /// A share of a card's time, 1 to 100.
    Percent(u8)
}

/// An amount of memory. Its arithmetic saturates, since some amounts come from tenants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    pub const fn whole_mib(self) -> u64 {
        self.0 >> 20
    }

    pub const fn mib_rounded_up(self) -> u64 {
        self.0.div_ceil(1 << 20)
    }

    /// Multiplies by a ratio, rounding down.
    pub fn scaled(self, numerator: u64, denominator: u64) -> Self {
        let scaled = u128::from(self.0) * u128::from(numerator) / u128::from(denominator.max(1));
        Self(scaled.try_into().unwrap_or(u64::MAX))
    }
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self(0), Add::add)
    }
}

/// `4 GiB`, `3.7 GiB`, `512 MiB`. It rounds down, so that a request for the free figure of a message fits.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let (shift, unit) = units.into_iter().find(|(shift, _)| self.0 >> shift > 0).unwrap_or((0, "B"));
        let tenths = self.scaled(10, 1 << shift).0;
        match tenths % 10 {
            0 => f.pad(&format!("{} {unit}", tenths / 10)),
            tenth => f.pad(&format!("{}.{tenth} {unit}", tenths / 10)),
        }
    }
}

/// A card's UUID, stored and printed as `GPU-...`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Uuid(pub GpuUuid);

impl Uuid {
    /// Whether `prefix` starts this UUID, in any letter case.
    pub fn starts_with(self, prefix: &str) -> bool {
        self.to_string().get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TryFrom<String> for Uuid {
    type Error = gpuslice_region::BadUuid;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<Uuid> for String {
    fn from(uuid: Uuid) -> Self {
        uuid.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_print_in_the_largest_unit_rounded_down() {
        let printed = [0, 1023, 512 << 20, (4 << 30) - 1, 4 << 30].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "512 MiB", "3.9 GiB", "4 GiB"]);
    }
}
