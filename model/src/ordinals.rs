//! How CUDA will number a container's cards.

use crate::cards::Inventory;
use crate::request::Names;
use crate::units::{CudaOrdinal, Uuid};

/// The ordinal of each of `cards` under the container's variables; `None` for one that they hide.
pub fn of(cards: &[Uuid], inventory: &Inventory, variables: &Names) -> Vec<Option<CudaOrdinal>> {
    let by_bus = variables.get("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    let fastest_first = inventory.cuda_order.as_deref().filter(|_| !by_bus).unwrap_or_default();
    let mut order: Vec<Uuid> = inventory.cards.iter().map(|card| card.uuid).filter(|id| cards.contains(id)).collect();
    order.sort_by_key(|card| fastest_first.iter().position(|other| other == card));
    if let Some(list) = variables.get("CUDA_VISIBLE_DEVICES") {
        order = visible(&order, list);
    }
    cards.iter().map(|card| order.iter().position(|other| other == card).map(CudaOrdinal)).collect()
}

/// As CUDA reads the list: the first item that names no card ends it, and a card named twice empties it.
fn visible(order: &[Uuid], list: &str) -> Vec<Uuid> {
    let named = |item: &str| match item.parse::<usize>() {
        Ok(index) => order.get(index).copied(),
        Err(_) => {
            let mut matches = order.iter().filter(|card| item.starts_with("GPU-") && card.starts_with(item));
            matches.next().filter(|_| matches.next().is_none()).copied()
        }
    };
    let mut visible = Vec::new();
    for card in list.split(',').map(str::trim).map_while(named) {
        if visible.contains(&card) {
            return Vec::new();
        }
        visible.push(card);
    }
    visible
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory, names, uuid};

    fn ordinals(cards: &[u8], variables: &[(&str, &str)]) -> Vec<Option<usize>> {
        let inventory = Inventory { cuda_order: Some(vec![uuid(2), uuid(1), uuid(0)]), ..inventory(&[16, 24, 80]) };
        let cards: Vec<Uuid> = cards.iter().map(|&index| uuid(index)).collect();
        of(&cards, &inventory, &names(variables)).into_iter().map(|ordinal| ordinal.map(|n| n.0)).collect()
    }

    #[test]
    fn a_container_counts_only_its_own_cards_fastest_first() {
        assert_eq!(ordinals(&[0, 1], &[]), [Some(1), Some(0)]);
        assert_eq!(ordinals(&[0], &[]), [Some(0)]);
        assert_eq!(ordinals(&[0, 1], &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")]), [Some(0), Some(1)]);
    }

    #[test]
    fn the_visible_devices_are_read_as_cuda_reads_them() {
        for (list, expected) in [
            ("1", [Some(0), None]),
            ("1,0", [Some(0), Some(1)]),
            ("0,7,1", [None, Some(0)]),
            ("GPU-a0", [Some(0), None]),
            ("GPU-a", [None, None]),
            ("0,0", [None, None]),
            ("", [None, None]),
        ] {
            assert_eq!(ordinals(&[0, 1], &[("CUDA_VISIBLE_DEVICES", list)]), expected, "{list}");
        }
    }
}
