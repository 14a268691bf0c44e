//! The extended resource on a node.

use std::collections::BTreeMap;

use gpuslice_model::units::Bytes;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{Api, Patch, PatchParams};
use serde_json::json;

pub const NAME: &str = "gpuslice.dev/memory";

/// Our entry in a list of resources.
pub fn amount(resources: Option<&BTreeMap<String, Quantity>>) -> Option<Bytes> {
    parse(&resources?.get(NAME)?.0)
}

/// The node's figure, unless its capacity and its allocatable differ.
pub fn published(node: &Node) -> Option<Bytes> {
    let status = node.status.as_ref()?;
    amount(status.capacity.as_ref()).filter(|&capacity| amount(status.allocatable.as_ref()) == Some(capacity))
}

/// `None` takes the resource away. The scheduler reads allocatable, which the kubelet would copy only seconds later.
pub async fn publish(nodes: &Api<Node>, node: &str, figure: Option<Bytes>) -> kube::Result<()> {
    let resources = json!({NAME: figure.map(|bytes| format!("{}Mi", bytes.mib_rounded_up()))});
    let patch = Patch::Merge(json!({"status": {"capacity": resources, "allocatable": resources}}));
    nodes.patch_status(node, &PatchParams::default(), &patch).await.map(drop)
}

/// A whole number, as the API server spells one.
fn parse(quantity: &str) -> Option<Bytes> {
    let (digits, suffix) = quantity.split_at(quantity.find(|c: char| !c.is_ascii_digit()).unwrap_or(quantity.len()));
    let power = |base: u64, units: [&str; 6]| Some(base.pow((1..).zip(units).find(|(_, unit)| *unit == suffix)?.0));
    let scale = match suffix.strip_prefix('e') {
        Some(exponent) => 10u64.checked_pow(exponent.parse().ok()?)?,
        None if suffix.is_empty() => 1,
        None => power(1024, ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).or(power(1000, ["k", "M", "G", "T", "P", "E"]))?,
    };
    Some(Bytes(digits.parse::<u64>().ok()?.saturating_mul(scale)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_whole_quantity_is_read() {
        let read = ["0", "4294967296", "4Gi", "3000Mi", "2048G", "4e9"].map(|text| parse(text).unwrap().0);
        assert_eq!(read, [0, 4 << 30, 4 << 30, 3000 << 20, 2_048_000_000_000, 4_000_000_000]);
        assert_eq!(["", "Gi", "4096m", "-1"].map(parse), [None; 4]);
    }
}
