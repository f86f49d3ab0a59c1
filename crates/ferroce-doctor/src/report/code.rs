//! The checks, and the codes of what they find. Scripts match on these names: add, but never rename.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::facts::choices;

choices! {
    /// A layer of the stack, from the bottom up.
    Check {
        /// The PCI adapter.
        Adapter,
        /// Kernel modules.
        Driver,
        /// `/dev/infiniband`.
        Nodes,
        /// libibverbs and its providers.
        Library,
        /// Port state and link layer.
        Port,
        /// InfiniBand's subnet manager.
        Subnet,
        /// The network interface.
        Interface,
        /// The GID table.
        Gid,
        /// Limits on registered memory.
        Memory,
        /// The host's firewall.
        Firewall,
        /// PFC, ECN and DSCP.
        Qos,
        /// Interrupt affinity.
        Irq,
        /// Error counters.
        Counters,
        /// A real transfer.
        Transfer,
        /// Agreement between two hosts, and the path between them.
        Peer,
        /// The program on top.
        Program,
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! codes {
    ($($check:ident: $(#[$meaning:meta] $code:ident)*;)*) => {
        /// What was found.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Code {
            /// The check passed.
            Ok,
            /// The check could not be made.
            Unknown,
            $($(#[$meaning] $code,)*)*
        }

        impl Code {
            /// Every code.
            pub const ALL: &[Self] = &[Self::Ok, Self::Unknown, $($(Self::$code,)*)*];

            /// The check that it belongs to; `Ok` and `Unknown` come from any.
            pub(crate) fn check(self) -> Option<Check> {
                match self {
                    Self::Ok | Self::Unknown => None,
                    $($(Self::$code => Some(Check::$check),)*)*
                }
            }
        }
    };
}

codes! {
    Adapter:
        /// No known RDMA adapter is on the PCI bus, and there is no device.
        NoAdapter
        /// The PCIe link is narrower or slower than the adapter supports.
        PcieDegraded
        /// The adapter reports too little power from its slot.
        SlotPowerLow
        /// Its firmware hung, or refused a command.
        FirmwareError
        /// A PCIe bridge has ACS on. That is a warning only with GPU memory.
        AcsOn
        /// The IOMMU blocked an access.
        IommuFault;
    Driver:
        /// The kernel lacks the RDMA core.
        KernelNoRdma
        /// The kernel lacks a module.
        ModuleNotInstalled
        /// The adapter's driver is not loaded.
        DriverNotLoaded
        /// vfio or the like has the adapter.
        DriverTaken
        /// RoCE is off, so there is no device or no GID table.
        RoceDisabled
        /// There is no device, for another reason.
        NoRdmaDevice
        /// A vendor's OFED is built for another kernel.
        OfedOtherKernel
        /// `ib_uverbs` is not loaded.
        UverbsMissing
        /// `rdma_ucm` is not loaded.
        CmMissing
        /// `ib_umad` is not loaded, on InfiniBand.
        UmadMissing
        /// The driver is loaded, and gave up on the adapter.
        ProbeFailed
        /// A ConnectX has a node GUID of zero, as a virtual function does until it is given one.
        ZeroGuid;
    Nodes:
        /// A file in `/dev/infiniband` is absent or wrong.
        NodeMissing
        /// Its mode or a cgroup forbids opening it.
        NodeDenied;
    Library:
        /// libibverbs is absent.
        LibraryMissing
        /// The device's provider, or its `.driver` file, is absent.
        ProviderMissing
        /// The provider does not fit libibverbs or the kernel's driver.
        ProviderMismatch
        /// A tool found no device.
        NoDeviceListed
        /// A tool found no device of the name given.
        NoSuchDevice;
    Port:
        /// The port or its interface is switched off.
        PortDisabled
        /// The port has no link.
        NoLink
        /// The port is down, for a reason that is not shown.
        PortDown
        /// An InfiniBand virtual function is down on a link that is up.
        VfNotEnabled
        /// ibstat stopped at one device.
        IbstatAborted
        /// The adapter refused a cable's module.
        CableError
        /// A port went down under a program.
        LinkFlapped
        /// NCCL uses InfiniBand and RoCE ports together (a warning), or both kinds are active (a note).
        MixedLinkLayers;
    Subnet:
        /// No subnet manager has reached the InfiniBand port.
        NoSubnetManager
        /// A subnet manager may exist, but has not configured the port.
        PortNotConfigured
        /// A tool such as ibnetdiscover does not apply to Ethernet.
        IbToolOnEthernet
        /// Such a tool could not open its port.
        MadPortFailed;
    Interface:
        /// The interface has no IP address, so the GIDs are link-local only.
        NoAddress
        /// The RoCE MTU is below 4096 on an adapter (a note), or no packet fits (a fault).
        MtuSmall
        /// Two RoCE interfaces are in one IPv4 subnet. With `arp_ignore` or `arp_filter` it is a note.
        SharedSubnet
        /// Soft-RoCE or `--net` is on the interface of a ConnectX, which takes UDP 4791 itself.
        UdpPortTaken;
    Gid:
        /// This network namespace has no GID.
        GidTableEmpty
        /// It has no GID 0.
        FirstGidEmpty
        /// The table does not match the interface's addresses.
        GidStale
        /// Index 3, which many programs assume, is empty, link-local or RoCE v1.
        GidSparse
        /// The same holds for the index in `NCCL_IB_GID_INDEX` or the like.
        GidIndexWrong
        /// The port has only RoCE v1.
        RoceV1Only
        /// The connection manager prefers RoCE v1.
        CmRoceV1
        /// A program ran with a GID of all zeros.
        GidEmpty;
    Memory:
        /// Locked memory is under 1 GiB (a warning) or 1 MiB (a fault, unless `CAP_IPC_LOCK` lifts it).
        MemlockLow
        /// Registering memory failed.
        RegistrationFailed
        /// A verbs process is within 10% of `vm.max_map_count`.
        TooManyMappings
        /// Registering failed with `Bad address`, or with GPU memory.
        MemoryNotPinnable
        /// nvidia-peermem does not load.
        PeerMemoryMissing
        /// Making a CQ, QP or SRQ failed.
        QueueCreationFailed;
    Firewall:
        /// UDP 4791 is dropped. That stops Soft-RoCE and the soft device; an adapter bypasses the firewall.
        FirewallBlocksUdp
        /// TCP 4791 was opened in its place.
        FirewallTcpOnly;
    Qos:
        /// PFC is off.
        PfcOff
        /// ECN is off.
        EcnOff
        /// The DSCP of the connection manager, or of `NCCL_IB_TC` or the like, gets a priority without PFC.
        DscpMismatch;
    Irq:
        /// All interrupts go to one CPU.
        IrqOneCpu
        /// Interrupts go to another NUMA node.
        IrqRemoteNode;
    Counters:
        /// An error counter rose within half a second.
        CountersRising
        /// An error counter in a copy or a paste is not zero. In a paste, 100 or more is a warning.
        CountersNonzero;
    Transfer:
        /// A SEND, WRITE or READ between two QPs of one port failed.
        TransferFailed
        /// The same failed on the soft device.
        SoftDeviceFailed;
    Peer:
        /// The two ends' link layers differ.
        LinkLayerMismatch
        /// Their RoCE versions differ.
        RoceVersionMismatch
        /// Their MTUs differ. That is a fault even if the transfers, which use the smaller, pass.
        MtuMismatch
        /// The route to the peer is missing, or leaves through another interface.
        NoRoute
        /// One of the two hosts has no port to test.
        PeerNotReady
        /// The QPs did not connect.
        ConnectFailed
        /// A small message got no answer.
        PeerSilent
        /// A full packet was lost.
        LargePacketsLost
        /// A WRITE or READ between the hosts failed.
        PeerTransferFailed
        /// ARP or neighbour discovery for the peer's GID got no answer.
        NeighbourUnresolved;
    Program:
        /// A test's TCP connection failed.
        NoServer
        /// A completion's status points at the program.
        CompletionError
        /// Samba advertises RDMA, but SMB Direct needs the kernel's ksmbd.
        SmbDirectNeedsKsmbd
        /// UCX or libfabric found no transport.
        NoTransport
        /// Open MPI's openib cannot use the device.
        OpenibFailed
        /// A paste has an error of no known kind.
        ErrorNotUnderstood;
}
