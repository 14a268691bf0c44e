//! The limiter's copy of the driver's tree of objects, as far as limits depend on it.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use crate::driver::Name;

/// A card's position in the policy, once it has been asked for.
pub type Card = Option<usize>;

/// Several objects may name one block of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device(Card),
    Subdevice(Card),
    Memory(BlockId),
    Context,
    /// A channel group on a copy or video engine.
    OtherGroup,
    Channel,
}

#[derive(Default)]
pub struct Objects(BTreeMap<Name, (u32, Kind)>);

impl Objects {
    pub fn insert(&mut self, name: Name, parent: u32, kind: Kind) {
        self.0.insert(name, (parent, kind));
    }

    pub fn kind(&self, name: Name) -> Option<Kind> {
        self.0.get(&name).map(|&(_, kind)| kind)
    }

    pub fn set_card(&mut self, name: Name, gpu: usize) {
        if let Some((_, Kind::Device(card) | Kind::Subdevice(card))) = self.0.get_mut(&name) {
            *card = Some(gpu);
        }
    }

    /// The subdevice through which to ask about `name`, which is one itself or is a device.
    pub fn subdevice(&self, name: Name) -> Option<Name> {
        match self.kind(name) {
            Some(Kind::Subdevice(_)) => Some(name),
            _ => self.children(name).find(|(_, kind)| matches!(kind, Kind::Subdevice(_))).map(|(name, _)| name),
        }
    }

    /// What a free of `name` takes with it, parents first.
    pub fn subtree(&self, name: Name) -> Vec<(Name, Kind)> {
        if name.is_client() {
            return self.of_client(name).map(|(&name, &(_, kind))| (name, kind)).collect();
        }
        let Some(kind) = self.kind(name) else { return Vec::new() };
        let mut found = vec![(name, kind)];
        let mut next = 0;
        while let Some(&(parent, kind)) = found.get(next) {
            // Leaves are not searched, so that freeing one block does not cost a walk over all the others.
            if !matches!(kind, Kind::Memory(_) | Kind::Channel) {
                found.extend(self.children(parent).filter(|&(child, _)| child != name));
            }
            next += 1;
        }
        found
    }

    pub fn remove(&mut self, name: Name) {
        self.0.remove(&name);
    }

    fn children(&self, parent: Name) -> impl Iterator<Item = (Name, Kind)> {
        let children = self.of_client(parent).filter(move |(_, (handle, _))| *handle == parent.handle);
        children.map(|(&name, &(_, kind))| (name, kind))
    }

    fn of_client(&self, name: Name) -> impl Iterator<Item = (&Name, &(u32, Kind))> {
        self.0.range(name.sibling(0)..=name.sibling(u32::MAX))
    }
}
