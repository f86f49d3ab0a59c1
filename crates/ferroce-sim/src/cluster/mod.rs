//! The fabric as a provider: each host has a device, which programs use through the ordinary API.
//!
//! | Module | Which is |
//! |---|---|
//! | `device` | the provider: each verb is the engine's, under the one lock |
//! | `world` | the network and all hosts, which that lock protects |
//! | `clock` | how a wait passes time |
//! | `tasks`, `scope` | threads that take turns, so that their order is the same in every run |
//! | `watchers`, `runtime` | futures, and a tokio runtime on the cluster's clock |

mod clock;
mod device;
#[cfg(feature = "tokio")]
mod runtime;
mod scope;
mod tasks;
mod watchers;
mod world;

use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferroce::{Device, Errno};

use self::clock::Shared;
use self::device::VirtualHost;
pub use self::scope::{Scope, Task};
use self::tasks::Interest;
use self::world::World;
use crate::network::frame::Family;
use crate::{Error, Network, NicSpec, SwitchSpec, Topology};

/// Time passes only while every task waits, and one seed gives one run.
#[derive(Debug)]
pub enum VirtualTime {}

/// Time follows the wall clock, so that event loops and any thread can wait. Runs differ.
///
/// ```
/// use std::thread;
/// use std::time::Duration;
/// use ferroce_sim::{Cluster, LinkSpec, NicSpec, RealTime, SwitchSpec, Topology};
///
/// let star = Topology::star(2, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let cluster: Cluster<RealTime> = Cluster::in_real_time(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
/// thread::sleep(Duration::from_millis(2));
/// assert!(cluster.now() >= Duration::from_millis(1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub enum RealTime {}

/// A fabric whose hosts have RDMA devices.
///
/// Every timeout of those devices counts in the cluster's time. In [`VirtualTime`], only the thread that made the
/// cluster and the tasks of its [`scope`](Self::scope) may wait or poll. A wait that nothing could ever end fails
/// with `EDEADLK`. With the `tokio` feature, `block_on` runs async programs in the same time.
///
/// ```
/// use std::time::Duration;
/// use ferroce::ConnectionOptions;
/// use ferroce_sim::{Cluster, LinkSpec, NicSpec, SwitchSpec, Topology};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1)).loss(0.01);
/// let cluster = Cluster::new(&Topology::star(2, link)?, &SwitchSpec::default(), &NicSpec::default(), 7)?;
/// let on = |host| ferroce::Result::<_>::Ok(ConnectionOptions::new().pd(&cluster.device(host)?.alloc_pd()?));
/// let mut listener = on(1)?.listen("0.0.0.0:7471")?;
///
/// cluster.scope(|scope| {
///     let server = scope.spawn(|| listener.accept()?.send(b"hello"));
///     let mut client = on(0)?.connect((cluster.address(1), 7471))?;
///     assert_eq!(client.recv()?.expect("a message").data(), b"hello");
///     server.join()
/// })?;
/// # Ok(())
/// # }
/// ```
pub struct Cluster<Clock = VirtualTime> {
    shared: Arc<Shared>,
    clock: PhantomData<Clock>,
}

impl<Clock> fmt::Debug for Cluster<Clock> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").finish_non_exhaustive()
    }
}

impl Cluster {
    /// A cluster in virtual time, at time zero.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{Cluster, LinkSpec, NicSpec, SwitchSpec, Topology};
    ///
    /// let star = Topology::star(2, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
    /// let cluster = Cluster::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
    /// assert_eq!((cluster.now(), cluster.address(1).to_string()), (Duration::ZERO, "10.0.0.2".to_owned()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(topology: &Topology, switches: &SwitchSpec, nics: &NicSpec, seed: u64) -> Result<Self, Error> {
        let world = World::new(topology, switches, nics, seed, false)?;
        Ok(Self { shared: Shared::in_virtual_time(world), clock: PhantomData })
    }

    /// Lets time pass, and the other tasks run. Zero only gives them a turn.
    pub fn sleep(&self, time: Duration) -> ferroce::Result<()> {
        Ok(self.shared.suspend(Some(time), Interest::Nothing)?)
    }
}

impl Cluster<RealTime> {
    /// A cluster that a thread of its own keeps in step with the wall clock. Its devices have descriptors.
    ///
    /// ```
    /// use std::thread;
    /// use std::time::Duration;
    /// use ferroce::ConnectionOptions;
    /// use ferroce_sim::{Cluster, LinkSpec, NicSpec, SwitchSpec, Topology};
    ///
    /// let star = Topology::star(2, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
    /// let cluster = Cluster::in_real_time(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
    /// let on = |host| ferroce::Result::<_>::Ok(ConnectionOptions::new().pd(&cluster.device(host)?.alloc_pd()?));
    /// let mut listener = on(1)?.listen("0.0.0.0:7471")?;
    ///
    /// let server = thread::spawn(move || listener.accept()?.send(b"hello")); // an ordinary thread
    /// let mut client = on(0)?.connect((cluster.address(1), 7471))?;
    /// assert_eq!(client.recv()?.expect("a message").data(), b"hello");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn in_real_time(topology: &Topology, switches: &SwitchSpec, nics: &NicSpec, seed: u64) -> Result<Self, Error> {
        let world = World::new(topology, switches, nics, seed, true)?;
        Ok(Self { shared: Shared::in_real_time(world)?, clock: PhantomData })
    }
}

impl<Clock> Cluster<Clock> {
    /// Opens a host's device. All opens of one host share its NIC, and keep the cluster alive.
    pub fn device(&self, host: usize) -> ferroce::Result<Device> {
        self.with_network(|network| network.check_host(host)).map_err(|error| Errno::ENODEV.because(error.0))?;
        let (name, host) = (format!("sim{host}"), VirtualHost { shared: self.shared.clone(), index: host });
        Device::from_provider(Arc::new(ferroce_device::Device::<VirtualHost>::open(&host, &name)?))
    }

    /// A host's IPv4 address: 10.0.0.1 for host 0, and so on. It also has `fd00::1` and `fe80::1`, likewise.
    pub fn address(&self, host: usize) -> IpAddr {
        Family::V4.address(host)
    }

    /// The time since the start.
    pub fn now(&self) -> Duration {
        self.shared.now()
    }

    /// Lends the links and switches, for faults, taps and statistics.
    /// Neither `call` nor a tap's observer may use the cluster or its devices, as the lock is held.
    pub fn with_network<T>(&self, call: impl FnOnce(&mut Network) -> T) -> T {
        call(&mut self.shared.enter().network)
    }
}

impl<Clock> Clone for Cluster<Clock> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), clock: PhantomData }
    }
}
