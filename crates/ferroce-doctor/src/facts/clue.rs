//! The well-known lines that a paste can hold. `paste/known-lines.tsv` has their patterns.

use serde::de::value::{self, StrDeserializer};
use serde::{Deserialize, Serialize};

use super::values::choices;

choices! {
    /// A well-known line of a tool's output or of a configuration.
    Clue {
        /// The kernel has no RDMA subsystem.
        NoKernelRdma,
        /// modprobe does not find a module.
        ModuleNotFound,
        /// A module was built for another kernel.
        ModuleMismatch,
        /// The verbs interface of the kernel is absent.
        NoUverbs,
        /// librdmacm finds no kernel interface.
        NoCm,
        /// ibstat aborted on a device.
        IbstatAborted,
        /// A shared library is absent.
        NoLibrary,
        /// libibverbs finds no provider configuration, or no provider for a device.
        NoProvider,
        /// libibverbs cannot load a provider.
        ProviderNotLoaded,
        /// A provider and its kernel driver disagree.
        ProviderAbi,
        /// A device did not open.
        OpenFailed,
        /// A tool lists no device.
        NoDevices,
        /// A tool was given a name that no device has.
        NoSuchDevice,
        /// A program found its port down.
        PortNotActive,
        /// An InfiniBand management tool could not open a port.
        MadFailed,
        /// show_gids lists nothing.
        NoGids,
        /// A test on RoCE ran with a link-local GID, or none.
        LinkLocalGid,
        /// The two ends chose different kinds of GID.
        GidMismatch,
        /// Registering memory failed.
        RegisterFailed,
        /// A firewall rule opens TCP 4791.
        Tcp4791,
        /// The firewall passes UDP 4791, at least for some peers.
        Udp4791,
        /// A firewall rule drops or rejects UDP 4791.
        UdpBlocked,
        /// A test's own TCP connection failed.
        NoServer,
        /// The connection manager found no device for an address.
        AddressUnresolved,
        /// The connection manager's peer refused.
        Rejected,
        /// A queue pair did not reach RTR.
        RtrFailed,
        /// The peer never answered.
        RetryExceeded,
        /// A completion failed with a status that points at the program.
        CompletionError,
        /// Samba is set to advertise RDMA.
        SambaRdma,
        /// The driver gave up on an adapter.
        ProbeFailed,
        /// An adapter's firmware hung or reported a fatal error.
        FirmwareFailed,
        /// An adapter finds its slot's power too low.
        SlotPower,
        /// An adapter refused a cable or module.
        CableError,
        /// A port went down under a running program.
        LinkFlapped,
        /// The IOMMU blocked a device's access to memory.
        IommuFault,
        /// A PCIe bridge redirects traffic between devices.
        AcsOn,
        /// A program gives GPU memory to the adapter.
        GpuMemory,
        /// The module that lends GPU memory to adapters does not load.
        PeerMemoryFailed,
        /// Registering memory failed with EFAULT.
        RegisterBadAddress,
        /// Registering memory failed with an error that no limit gives.
        RegisterRefused,
        /// Making a queue failed with ENOMEM.
        QueueNoMemory,
        /// A program ran with a GID of all zeros.
        EmptyGid,
        /// NCCL uses a port, of the link layer given.
        NcclPort,
        /// NCCL refused to connect ports of different link layers.
        LinksRefused,
        /// The kernel has no route to a peer's GID.
        NoRouteToGid,
        /// The kernel got no MAC address for a peer's GID.
        NeighbourTimeout,
        /// UCX lacks a device or transport that it was told to use.
        NotAvailable,
        /// A library found no transport that it could use.
        NoTransport,
        /// Open MPI's openib component could not use a device.
        OpenibFailed,
        /// An adapter's firmware refused a command.
        CommandRefused,
        /// The module that lends GPU memory to adapters is loaded.
        PeerMemoryLoaded,
        /// Registering through dma-buf is not supported.
        NoDmaBuf,
        /// The kernel does not know a call that a library made.
        CallUnknown,
        /// Making a queue failed with an error that no limit on memory gives.
        QueueRefused,
        /// Making a queue failed, for a reason not given.
        QueueFailed,
    }
}

impl Clue {
    /// The clue that snapshots call `name`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::deserialize(StrDeserializer::<value::Error>::new(name)).ok()
    }

    pub(crate) fn name(self) -> String {
        serde_json::to_value(self).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
    }

    /// Whether programs often carry on after it, so that it does not account for the errors that follow.
    pub(crate) fn is_survivable(self) -> bool {
        use Clue::*;
        let logged =
            matches!(self, SlotPower | CableError | CommandRefused | IommuFault | ProbeFailed | ModuleMismatch);
        let of_another_tool = matches!(self, IbstatAborted | MadFailed | ModuleNotFound | PeerMemoryFailed);
        let warned = matches!(self, ProviderNotLoaded | OpenibFailed | NotAvailable | EmptyGid);
        logged || of_another_tool || warned || self.is_setting()
    }

    /// Whether it tells how things are set up, and so accounts for no error on its line.
    pub(crate) fn is_setting(self) -> bool {
        use Clue::*;
        matches!(
            self,
            AcsOn | GpuMemory | PeerMemoryLoaded | NcclPort | LinkLocalGid | SambaRdma | Tcp4791 | Udp4791 | UdpBlocked
        )
    }
}
