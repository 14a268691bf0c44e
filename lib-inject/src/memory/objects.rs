//! The limiter's copy of the driver's tree of objects, as far as limits depend on it.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use crate::driver::ObjectId;

/// A card's position in the policy, once it has been asked for.
pub type KnownGpu = Option<usize>;

/// Several objects may refer to one block of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Device(KnownGpu),
    Subdevice(KnownGpu),
    Memory(BlockId),
    Context,
    /// A channel group on a copy or video engine.
    OtherGroup,
    /// One of a context's.
    Channel,
    OtherChannel,
    Doorbell,
}

#[derive(Default)]
pub struct Objects(BTreeMap<ObjectId, (u32, ObjectKind)>);

impl Objects {
    pub fn insert(&mut self, id: ObjectId, parent: u32, kind: ObjectKind) {
        self.0.insert(id, (parent, kind));
    }

    pub fn kind(&self, id: ObjectId) -> Option<ObjectKind> {
        self.0.get(&id).map(|&(_, kind)| kind)
    }

    pub fn parent(&self, id: ObjectId) -> Option<ObjectId> {
        self.0.get(&id).map(|&(parent, _)| id.sibling(parent))
    }

    pub fn set_card(&mut self, id: ObjectId, gpu: usize) {
        if let Some((_, ObjectKind::Device(card) | ObjectKind::Subdevice(card))) = self.0.get_mut(&id) {
            *card = Some(gpu);
        }
    }

    /// The subdevice through which to ask about `id`, which is one itself or is a device.
    pub fn subdevice(&self, id: ObjectId) -> Option<ObjectId> {
        match self.kind(id) {
            Some(ObjectKind::Subdevice(_)) => Some(id),
            _ => self.children(id).find(|(_, kind)| matches!(kind, ObjectKind::Subdevice(_))).map(|(id, _)| id),
        }
    }

    /// What a free of `id` takes with it, parents first.
    pub fn subtree(&self, id: ObjectId) -> Vec<(ObjectId, ObjectKind)> {
        if id.is_client() {
            return self.of_client(id).map(|(&id, &(_, kind))| (id, kind)).collect();
        }
        let Some(kind) = self.kind(id) else { return Vec::new() };
        let mut found = vec![(id, kind)];
        let mut next = 0;
        while let Some(&(parent, kind)) = found.get(next) {
            // Leaves are not searched, so that freeing one block does not cost a walk over all the others.
            if !matches!(kind, ObjectKind::Memory(_) | ObjectKind::Channel | ObjectKind::OtherChannel) {
                found.extend(self.children(parent).filter(|&(child, _)| child != id));
            }
            next += 1;
        }
        found
    }

    pub fn remove(&mut self, id: ObjectId) {
        self.0.remove(&id);
    }

    fn children(&self, parent: ObjectId) -> impl Iterator<Item = (ObjectId, ObjectKind)> {
        let children = self.of_client(parent).filter(move |(_, (handle, _))| *handle == parent.handle);
        children.map(|(&id, &(_, kind))| (id, kind))
    }

    fn of_client(&self, id: ObjectId) -> impl Iterator<Item = (&ObjectId, &(u32, ObjectKind))> {
        self.0.range(id.sibling(0)..=id.sibling(u32::MAX))
    }
}
