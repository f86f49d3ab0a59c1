//! The table of a context's live objects, and of which uses which.

use std::collections::BTreeMap;

use ferroce_provider::{
    AhHandle, ChannelHandle, CqHandle, Gid, MrHandle, MrInit, MwHandle, PdHandle, QpHandle, SrqHandle,
};

/// What the provider has allocated for an object.
pub(crate) enum Resource {
    Qp {
        handle: QpHandle,
        groups: Vec<(Gid, u16)>,
    },
    Ah(AhHandle),
    Mw(MwHandle),
    Mr {
        handle: MrHandle,
        lkey: u32,
        pd: PdHandle,
        init: Box<MrInit>,
    },
    Srq(SrqHandle),
    Cq(CqHandle),
    Channel(ChannelHandle),
    Pd(PdHandle),
    /// This many bytes of the device's memory.
    DeviceMemory(usize),
    /// A parent or thread domain, of which the provider knows nothing.
    Hint,
}

impl Resource {
    /// The order of destruction: users before what they use.
    pub(super) fn order(&self) -> u8 {
        match self {
            Self::Qp { .. } | Self::Ah(_) => 0,
            Self::Mw(_) | Self::Srq(_) => 1,
            Self::Mr { .. } | Self::Cq(_) => 2,
            Self::Channel(_) | Self::Pd(_) | Self::DeviceMemory(_) | Self::Hint => 3,
        }
    }
}

pub(crate) struct Entry {
    pub resource: Resource,
    /// The objects that it keeps busy without the provider knowing.
    uses: Box<[u32]>,
    pub(super) users: u32,
}

/// A context's live objects, by the number in their C `handle`.
#[derive(Default)]
pub(crate) struct Objects {
    pub entries: BTreeMap<u32, Entry>,
    next: u32,
    /// How many of them are a [`Resource::Hint`].
    pub hints: usize,
}

impl Objects {
    pub(crate) fn add(&mut self, resource: Resource, uses: Vec<u32>) -> u32 {
        while self.entries.contains_key(&self.next) {
            self.next = self.next.wrapping_add(1);
        }
        let id = self.next;
        self.next = id.wrapping_add(1);
        self.hints += usize::from(matches!(resource, Resource::Hint));
        self.entries.insert(id, Entry { resource, uses: Box::default(), users: 0 });
        self.set_uses(id, uses);
        id
    }

    pub(crate) fn set_uses(&mut self, id: u32, uses: Vec<u32>) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let old = std::mem::replace(&mut entry.uses, uses.as_slice().into());
        for (used, change) in old.into_iter().map(|id| (id, -1)).chain(uses.into_iter().map(|id| (id, 1))) {
            self.entries.entry(used).and_modify(|entry| entry.users = entry.users.saturating_add_signed(change));
        }
    }

    pub(crate) fn resource(&mut self, id: u32) -> Option<&mut Resource> {
        self.entries.get_mut(&id).map(|entry| &mut entry.resource)
    }
}
