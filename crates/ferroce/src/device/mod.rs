//! Devices.

mod builder;
mod choice;
mod event;
pub(crate) mod gid;
mod info;
pub(crate) mod shared;

use std::borrow::Cow;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use builder::DeviceBuilder;
#[cfg(feature = "soft")]
pub(crate) use builder::typed;
pub use event::{Event, ObjectId, Subject};
pub(crate) use info::is_up;
pub use info::{DeviceInfo, PortInfo};

use crate::usage::Meters;
use crate::waiting::{Deadline, mio_source, no_descriptor};
use crate::{Counters, DeviceAttr, GidEntry, PortAttr, Result, Usage, raw};

/// What is behind a [`Device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A device of the kernel's, through libibverbs: a NIC, or a driver such as Soft-RoCE.
    Hardware,
    /// ferroce's own RoCE v2, in this process.
    Soft,
    /// A provider given to [`Device::from_provider`].
    Custom,
}

/// An open device, as all its objects share it.
pub(crate) struct Context {
    pub(crate) provider: Arc<dyn raw::Provider>,
    /// Tells its objects from those of any other `Context`, whose keys and handles would mean something else here.
    pub(crate) id: u64,
    attr: DeviceAttr,
    kind: DeviceKind,
    process: u32,
    opened: Instant,
    pub(crate) meters: Meters,
}

impl Context {
    /// False in a forked child, whose copies of the handles still name the parent's objects in the kernel.
    pub(crate) fn in_owning_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// The time by the clock that the device lives by.
    #[cold]
    pub(crate) fn nanoseconds(&self) -> u64 {
        self.provider.virtual_time().unwrap_or_else(|| self.opened.elapsed()).as_nanos() as u64
    }

    /// Runs a call that destroys an object, and returns whether the object is gone.
    pub(crate) fn release(&self, destroy: impl FnOnce(&dyn raw::Provider) -> raw::Result<()>) -> bool {
        self.in_owning_process() && destroy(&*self.provider).is_ok()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.in_owning_process() {
            std::mem::forget(Arc::clone(&self.provider));
        }
    }
}

/// An open RDMA device. Clones are the same device, and it closes when they and all its objects are gone.
///
/// A forked child must open its own. It may drop what it inherited, which leaves the parent's objects alone, but must
/// not use it: registered memory is not mapped in the child.
///
/// ```
/// use ferroce::{Device, PortState};
///
/// for info in Device::list()? {
///     println!("{} ({:?}) has {} ports", info.name, info.kind, info.ports.len());
/// }
/// let device = Device::builder().device("soft").free_port().open()?;
/// println!("using {}, because {}", device.name(), device.reason());
/// assert_eq!(device.query_port(device.port())?.state, PortState::Active);
/// # Ok::<(), ferroce::Error>(())
/// ```
#[doc(alias = "ibv_context")]
#[derive(Clone)]
pub struct Device {
    context: Arc<Context>,
    port: u8,
    reason: Arc<str>,
}

crate::debug_as!(Device, |device| { name: device.name(), kind: device.kind(), port: device.port });

impl Device {
    /// Opens the device that `FERROCE_DEVICE` names (see [`open`](Self::open)), or else the best there is.
    ///
    /// That is the first hardware port that works. The soft device is chosen only under `ferroce run`, or where the
    /// host has no RDMA device at all: hardware that is down or unusable is an error, so that production never slides
    /// onto software unnoticed. [`kind`](Self::kind) and [`reason`](Self::reason) tell what was chosen.
    pub fn open_default() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens a device whatever `FERROCE_DEVICE` says.
    ///
    /// | `name` | Device |
    /// |---|---|
    /// | `mlx5_0`, `ferroce0` | the one with that name |
    /// | `mlx5_0:2` | that one, with port 2 as the default for its QPs |
    /// | `hardware` | the first hardware port that works |
    /// | `soft` | the soft device |
    /// | `auto` | the best there is |
    #[doc(alias = "ibv_open_device")]
    pub fn open(name: &str) -> Result<Self> {
        Self::builder().device(name).open()
    }

    /// Chooses a device and sets the soft device's options.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// Every device that this process could ask for: the hardware, usable or not, and then the soft device.
    ///
    /// A device that cannot be opened, as when libibverbs is missing, has the error as its [`attr`](DeviceInfo::attr).
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<DeviceInfo>> {
        Self::builder().list()
    }

    /// Puts the safe API over a provider of your own.
    pub fn from_provider(provider: Arc<dyn raw::Provider>) -> Result<Self> {
        Self::new(provider, DeviceKind::Custom, 1, "the program supplied the provider".into())
    }

    fn new(provider: Arc<dyn raw::Provider>, kind: DeviceKind, port: u8, reason: Cow<'_, str>) -> Result<Self> {
        let attr = provider.query_device()?;
        let context = Context {
            provider,
            id: ObjectId::next().0,
            attr,
            kind,
            process: std::process::id(),
            opened: Instant::now(),
            meters: Meters::default(),
        };
        Ok(Self { context: Arc::new(context), port, reason: reason.into() })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The provider; see [`raw`].
    pub fn as_raw(&self) -> &Arc<dyn raw::Provider> {
        &self.context.provider
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.context.attr.name
    }

    /// Whether it is hardware or software.
    pub fn kind(&self) -> DeviceKind {
        self.context.kind
    }

    /// Why this device was chosen, in words for a log.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The port that QPs use unless their options name another.
    pub fn port(&self) -> u8 {
        self.port
    }

    /// Its identity and limits, its NUMA node among them.
    #[doc(alias = "ibv_query_device")]
    pub fn attr(&self) -> &DeviceAttr {
        &self.context.attr
    }

    /// Whether it was reset or removed since it was opened. Its calls and waits then fail with
    /// [`DeviceLost`](crate::ErrorKind::DeviceLost), and dropping its objects frees their memory. Open it again to go on.
    pub fn is_lost(&self) -> bool {
        self.as_raw().is_lost()
    }

    /// The present state of `port`, counted from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn query_port(&self, port: u8) -> Result<PortAttr> {
        Ok(self.as_raw().query_port(port)?)
    }

    /// The filled entries of `port`'s GID table, as it is now.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_table"))]
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        Ok(self.as_raw().query_gids(port)?)
    }

    /// Its packet counts, those of dropped QPs included.
    pub fn counters(&self) -> Result<Counters> {
        Ok(self.as_raw().counters()?)
    }

    /// What the program has under way on it: requests in flight, registered bytes and latency.
    pub fn usage(&self) -> Usage {
        self.context.meters.read()
    }

    /// The next asynchronous event, or `None` if none comes in time. A timeout of `None` waits for ever.
    #[doc(alias = "ibv_get_async_event")]
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<Event>> {
        let event =
            Deadline::after(self.as_raw(), timeout.into()).wait(|timeout| self.as_raw().get_async_event(timeout))?;
        Ok(event.map(Event::new))
    }

    /// The next asynchronous event. Dropping the future loses nothing.
    #[cfg(feature = "tokio")]
    pub async fn wait_event_async(&self) -> Result<Event> {
        use std::os::fd::{AsFd, AsRawFd};
        // A runtime takes a descriptor only once, and clones of a device may wait at the same time.
        let fd = self.fd().ok().map(|_| self.as_fd().try_clone_to_owned()).transpose();
        let fd = fd.map_err(|error| crate::Error::os("cannot wait for events", &error))?;
        let mut watch = crate::waiting::Watch::default();
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(event) = self.wait_event(Duration::ZERO)? {
                return Ok(event);
            }
            // SAFETY: `fd` outlives `watch`.
            unsafe { watch.event(&**self.as_raw(), fd.as_ref().map(AsRawFd::as_raw_fd), &Deadline::Never).await }?;
        }
    }

    fn fd(&self) -> Result<RawFd> {
        self.as_raw().async_fd().ok_or_else(no_descriptor)
    }
}

mio_source! {
    /// Readable when there are events: call [`Device::wait_event`] with a zero timeout until it returns `None`.
    Device
}
