//! What is known about a host. `None` always means "not known", never "fine".
//!
//! These types are the snapshot format, which users store: add fields, but rename or remove none.

mod clue;
mod quotes;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};

pub use clue::Clue;
pub(crate) use quotes::Topic;
pub use values::{Firewall, Link, Node, PhysState, RoceVersion, State, Step};
pub(crate) use values::{choices, parse_number};

/// Declares records whose fields may all be absent from a snapshot.
macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$field_doc])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
        }
    )*};
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Leaves out the clues that only a later release knows, as this one would leave out their lines in a paste.
fn known_clues<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<Clue, BTreeSet<String>>, D::Error> {
    let all = BTreeMap::<String, BTreeSet<String>>::deserialize(input)?;
    Ok(all.into_iter().filter_map(|(name, mentions)| Some((Clue::named(&name)?, mentions))).collect())
}

/// The key in [`Facts::firewall`] for an interface that no rule names.
pub const ANY_INTERFACE: &str = "*";

/// The key in [`Facts::traffic_classes`] for the vendor driver's setting, which overrides all others.
pub(crate) const PORT_TRAFFIC_CLASS: &str = "tc/1/traffic_class";

records! {
    /// Everything that is known about one host.
    Facts {
        /// The host's name, where a paste covers several.
        name: Option<String>,
        /// Whether these facts come from pasted text, which shows only a part of the host.
        pasted: bool,
        /// The running kernel's release.
        kernel: Option<String>,
        /// Whether the facts were read inside a container.
        container: bool,
        /// The PCI functions that can do RDMA.
        adapters: Option<Vec<Adapter>>,
        /// The kernel's RDMA support.
        modules: Modules,
        /// `/dev/infiniband/rdma_cm`.
        cm_node: Option<Node>,
        /// libibverbs and its providers.
        library: Option<Library>,
        /// The kernel's RDMA devices.
        devices: Option<Vec<Device>>,
        /// The network interfaces that ports use, by name.
        interfaces: BTreeMap<String, Interface>,
        /// GID indexes that the user has fixed, by the setting that fixes each.
        chosen_gids: BTreeMap<String, u32>,
        /// Traffic classes that the user has fixed, by the setting that fixes each.
        traffic_classes: BTreeMap<String, u8>,
        /// The limit on locked memory.
        memlock: Option<Memlock>,
        /// The RDMA process that has the most memory mappings.
        mappings: Option<Mappings>,
        /// What the host's firewall does with RoCE v2, by interface.
        firewall: BTreeMap<String, Firewall>,
        /// A loopback transfer on ferroce's soft device.
        soft_trial: Option<Trial>,
        /// The interface on which the soft device is set to take UDP 4791.
        soft_interface: Option<String>,
        /// The counters in a paste, by the port or interface that it names for them, if any.
        counters: BTreeMap<String, BTreeMap<String, Counter>>,
        /// The lines of a paste that show facts, by topic and subject.
        quotes: BTreeMap<String, BTreeMap<String, String>>,
        /// The first lines of a paste that tell of an error and are of no known kind.
        unread_errors: Vec<String>,
        /// Well-known lines in a paste, each with the name that it mentions, if any.
        #[serde(deserialize_with = "known_clues")]
        clues: BTreeMap<Clue, BTreeSet<String>>,
    }

    /// A PCI function.
    Adapter {
        /// Its PCI address.
        address: String,
        /// Its product name.
        model: String,
        /// Its vendor and device IDs.
        id: Option<(u16, u16)>,
        /// The driver bound to it, or an empty string for none.
        driver: Option<String>,
        /// The PCIe link as trained.
        link: Option<PcieLink>,
        /// The best PCIe link that it supports.
        max_link: Option<PcieLink>,
        /// Its NUMA node.
        numa_node: Option<u32>,
        /// The vendor driver's `roce_enable` switch.
        roce_enabled: Option<bool>,
        /// The CPUs near it.
        local_cpus: Option<BTreeSet<u32>>,
        /// How many interrupts it has.
        interrupts: u32,
        /// The CPUs that serve those.
        interrupt_cpus: Option<BTreeSet<u32>>,
    }

    /// A PCIe link.
    PcieLink {
        /// The number of lanes.
        width: u32,
        /// The speed of each, in GT/s.
        speed: f64,
    }

    /// The kernel's RDMA support. Lists hold only the modules that matter here.
    Modules {
        /// The modules that are loaded.
        loaded: Option<BTreeSet<String>>,
        /// The modules that the running kernel has, on disk or built in.
        installed: Option<BTreeSet<String>>,
        /// The kernel releases for which a vendor OFED is built.
        ofed_kernels: BTreeSet<String>,
        /// Whether the RDMA core is present.
        core: Option<bool>,
        /// Whether `rdma_ucm` is.
        cm: Option<bool>,
        /// Whether `ib_umad` is.
        mad: Option<bool>,
    }

    /// libibverbs and its providers.
    Library {
        /// Whether `libibverbs.so.1` is installed.
        installed: bool,
        /// The N in the `lib*-rdmavN.so` that it loads.
        abi: Option<u32>,
        /// The providers that its configuration names.
        configured: BTreeSet<String>,
        /// The providers on disk, each with its values of N.
        providers: BTreeMap<String, BTreeSet<u32>>,
    }

    /// An RDMA device.
    Device {
        /// Its name; empty where a paste leaves it out.
        name: String,
        /// Its product name.
        model: Option<String>,
        /// Its node GUID.
        guid: Option<String>,
        /// The address of its PCI function.
        pci_address: Option<String>,
        /// The libibverbs provider that drives it.
        provider: Option<String>,
        /// Whether it is an SR-IOV virtual function.
        virtual_function: bool,
        /// Its node's name, such as `uverbs0`, or an empty string if the kernel gives it none.
        uverbs: Option<String>,
        /// That node's major and minor numbers.
        node_number: Option<(u32, u32)>,
        /// The version of the driver's interface to its provider.
        kernel_abi: Option<u32>,
        /// The state of that node.
        node: Option<Node>,
        /// Whether libibverbs was seen to open it.
        opened: bool,
        /// Its ports.
        ports: Vec<Port>,
    }

    /// A port of a device.
    Port {
        /// Its number, from 1.
        number: Option<u8>,
        /// The kind of RDMA on it.
        link: Option<Link>,
        /// The logical state.
        state: Option<State>,
        /// The physical state.
        phys_state: Option<PhysState>,
        /// The rate in Gb/s.
        rate: Option<f64>,
        /// The LID.
        lid: Option<u32>,
        /// The subnet manager's LID.
        sm_lid: Option<u32>,
        /// The RDMA MTU in bytes.
        active_mtu: Option<u32>,
        /// Its network interface.
        interface: Option<String>,
        /// The filled GID entries that were seen, by index.
        gids: BTreeMap<u32, Gid>,
        /// Whether `gids` is the whole table.
        gids_complete: bool,
        /// Whether a paste stops within or just after `gids`, so that nothing shows whether it is the whole table.
        gids_open_ended: bool,
        /// Whether the table has no room for any entry, as when RoCE is switched off.
        no_gid_table: bool,
        /// Whether a tool showed GID 0 to be empty.
        first_gid_empty: bool,
        /// The RoCE version that the connection manager starts connections with.
        cm_version: Option<RoceVersion>,
        /// The type of service that the connection manager sets.
        cm_tos: Option<u8>,
        /// Its error counters.
        counters: Option<BTreeMap<String, Counter>>,
        /// A loopback transfer on it.
        trial: Option<Trial>,
    }

    /// An error counter.
    Counter {
        /// Its value.
        total: Option<u64>,
        /// How much it rose while it was watched.
        rise: Option<u64>,
    }

    /// A network interface.
    Interface {
        /// Whether it is administratively up.
        up: Option<bool>,
        /// Its MTU in bytes.
        mtu: Option<u32>,
        /// Its addresses.
        addresses: Option<BTreeSet<IpAddr>>,
        /// The IPv4 subnets of those.
        subnets: BTreeSet<IpNet>,
        /// Whether `arp_ignore` or `arp_filter` keeps it from answering for other interfaces.
        strict_arp: bool,
        /// The priorities with priority flow control.
        pfc: Option<BTreeSet<u8>>,
        /// The priorities on which the adapter both reports and reacts to ECN marks.
        ecn: Option<BTreeSet<u8>>,
        /// The priority of each DSCP value; empty if the adapter does not classify by DSCP.
        dscp: Option<BTreeMap<u8, u8>>,
    }

    /// The limit on locked memory.
    Memlock {
        /// The soft limit in bytes.
        bytes: Option<u64>,
        /// Whether there is known to be no limit.
        unlimited: bool,
        /// Whether `CAP_IPC_LOCK` lifts it.
        lifted: Option<bool>,
    }

    /// A process's memory mappings.
    Mappings {
        /// Its process ID.
        pid: u32,
        /// How many it has.
        count: u64,
        /// `vm.max_map_count`.
        limit: u64,
    }

    /// The outcome of a test transfer.
    Trial {
        /// Whether every step passed.
        passed: bool,
        /// The first step that failed, and the error.
        failure: Option<(Step, String)>,
    }
}

/// A filled entry of a GID table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gid {
    /// The GID.
    pub address: Ipv6Addr,
    /// Its RoCE version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: Option<RoceVersion>,
    /// The interface whose address it is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub interface: Option<String>,
}

impl Gid {
    /// The IP address that it stands for.
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }

    /// Whether it is valid on its own link only.
    pub fn is_link_local(&self) -> bool {
        self.address.is_unicast_link_local()
    }
}

impl Device {
    /// Whether the kernel's own network stack carries its packets.
    pub fn is_software(&self) -> bool {
        matches!(self.provider.as_deref(), Some("rxe" | "siw"))
    }

    /// A port's name, such as `mlx5_0/1`.
    pub fn port_name(&self, port: &Port) -> String {
        match (self.name.as_str(), port.number) {
            ("", None) => "the port".to_owned(),
            ("", Some(number)) => format!("port {number}"),
            (name, None) => name.to_owned(),
            (name, Some(number)) => format!("{name}/{number}"),
        }
    }
}

impl Port {
    /// The GID to use: routable before link-local, then RoCE v2 before v1, then IPv4 before IPv6.
    pub fn best_gid(&self) -> Option<(u32, &Gid)> {
        let rank = |gid: &Gid| (gid.is_link_local(), gid.version == Some(RoceVersion::V1), gid.ip().is_ipv6());
        self.gids.iter().map(|(index, gid)| (*index, gid)).min_by_key(|(_, gid)| rank(gid))
    }
}

impl Adapter {
    /// Whether it is at `address`. lspci leaves out domain 0, which the kernel's log shows.
    pub(crate) fn is_at(&self, address: &str) -> bool {
        self.address.trim_start_matches("0000:") == address.trim_start_matches("0000:")
    }
}

impl Trial {
    /// A transfer that ran to its end, or to `failure`.
    pub fn finished(failure: Option<(Step, String)>) -> Self {
        Self { passed: failure.is_none(), failure }
    }

    /// How it ended, if that is known.
    pub(crate) fn outcome(&self) -> Option<Result<(), &(Step, String)>> {
        self.failure.as_ref().map(Err).or(self.passed.then_some(Ok(())))
    }
}

impl Facts {
    /// Every port, with its device.
    pub fn ports(&self) -> impl Iterator<Item = (&Device, &Port)> {
        self.devices.iter().flatten().flat_map(|device| device.ports.iter().map(move |port| (device, port)))
    }

    /// The adapter that `device` is on.
    pub(crate) fn adapter_of(&self, device: &Device) -> Option<&Adapter> {
        let address = device.pci_address.as_ref()?;
        self.adapters.iter().flatten().find(|adapter| adapter.is_at(address))
    }

    /// The adapter's device that takes the RoCE v2 packets of `interface` before the kernel sees them.
    pub(crate) fn roce_owner(&self, interface: &str) -> Option<&Device> {
        let serves = |port: &Port| {
            port.gids
                .values()
                .any(|gid| gid.version == Some(RoceVersion::V2) && gid.interface.as_deref() == Some(interface))
        };
        let connectx = |device: &Device| matches!(device.provider.as_deref(), Some("mlx4" | "mlx5"));
        self.ports().find(|(device, port)| connectx(device) && serves(port)).map(|(device, _)| device)
    }

    /// What is known about a port's network interface.
    pub fn interface_of(&self, port: &Port) -> Option<&Interface> {
        self.interfaces.get(port.interface.as_ref()?)
    }
}

/// Whether a GID marks an unused entry: all zeros, or on some drivers the bare default prefix.
pub(crate) fn is_empty_gid(gid: Ipv6Addr) -> bool {
    matches!(gid.segments(), [0 | 0xfe80, 0, 0, 0, 0, 0, 0, 0])
}
