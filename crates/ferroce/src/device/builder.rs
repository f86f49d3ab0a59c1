//! Choosing a device, and configuring the soft one.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use ferroce_soft::transport::{Cc, Recovery};
use ferroce_soft::{Config, SoftDevice};
use ferroce_verbs::VerbsDevice;

use super::choice::{Wish, choose};
use super::info;
use crate::transport::{CongestionControl, LossRecovery};
use crate::{Device, DeviceInfo, DeviceKind, Error, Result, raw};

pub(super) const VARIABLE: &str = "FERROCE_DEVICE";

/// Chooses a device and sets the soft device's options. [`Device::builder`] makes one.
///
/// Each option starts from its `FERROCE_*` variable, which a method overrides. Hardware ignores them all. Bad values
/// are reported by [`open`](Self::open).
///
/// ```
/// use ferroce::Device;
/// use ferroce::transport::{Dcqcn, Irn};
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/env.rs"));
/// let soft = Device::builder().device("soft").free_port();
/// let lossy = soft.clone().name("lossy0").fault("loss=1%").seed(7).open()?;
/// assert_eq!(lossy.name(), "lossy0");
///
/// // Nothing is checked or started before `open`.
/// let fussy = soft.clone().strict(true).like("connectx-3").memlock("8MiB");
/// let traced = soft.clone().link("udp").offload(false).pcap("run.pcap");
/// let public = soft.clone().net("eth0").port(4791);
/// let by_name = soft.clone().cc("dcqcn").recovery("irn").line_rate("25Gbps");
/// let by_value = soft.clone().congestion_control(Dcqcn::default()).loss_recovery(Irn::default());
/// assert!(soft.option("line-rate", "fast").open().is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    device: Option<String>,
    options: Vec<(String, OsString)>,
    free_port: bool,
    /// The program's own algorithms, which no text selects.
    own_cc: Option<Cc>,
    own_recovery: Option<Recovery>,
}

impl DeviceBuilder {
    /// The device to open, as for [`Device::open`], in place of `FERROCE_DEVICE`.
    pub fn device(self, name: &str) -> Self {
        Self { device: Some(name.to_owned()), ..self }
    }

    /// Sets any option of the soft device by name, with its value as on the command line.
    pub fn option(mut self, name: &str, value: &str) -> Self {
        self.options.push((name.to_owned(), value.into()));
        self
    }

    /// How to reach peers on this host: `auto` or `rings` for shared memory, or `udp` to always use the wire.
    pub fn link(self, link: &str) -> Self {
        self.option("link", link)
    }

    /// Opens the soft device to other hosts, through this network interface. A list such as `eth0,eth1` makes a
    /// device for each.
    pub fn net(self, interface: &str) -> Self {
        self.option("net", interface)
    }

    /// How many independent soft devices there are. [`device`](Self::device) picks one, such as `ferroce1`.
    pub fn nics(self, count: u8) -> Self {
        self.option("nics", &count.to_string())
    }

    /// How the soft device's port is addressed: `ethernet`, by GID, or `infiniband`, by LID.
    pub fn link_layer(self, layer: &str) -> Self {
        self.option("link-layer", layer)
    }

    /// The UDP port, which every peer must use too. Default 4791.
    pub fn port(self, port: u16) -> Self {
        Self { free_port: false, ..self }.option("port", &port.to_string())
    }

    /// Takes a UDP port that nothing uses, so that the device reaches only itself. For tests.
    pub fn free_port(self) -> Self {
        Self { free_port: true, ..self }
    }

    /// The soft device's name. Call it again to list the device under several.
    pub fn name(self, name: &str) -> Self {
        self.option("name", name)
    }

    /// Whether packets go to the kernel in batches that it or the NIC segments. Default on.
    pub fn offload(self, on: bool) -> Self {
        self.switch("offload", on)
    }

    /// Injects faults. Call it again, or use commas, for several.
    ///
    /// - By chance: `loss=1%`, `reorder=1%`, `duplicate=1%`, `corrupt=0.1%`.
    /// - For every packet: `delay=200us`, `rate=1Gbps`.
    /// - Scripted: `drop@read-response:2`, `fail@reg_mr:5`, `port-down=200ms@1s`, `qp-error@send:10`, `move-gid@1s`,
    ///   `reset@1s`.
    pub fn fault(self, faults: &str) -> Self {
        self.option("fault", faults)
    }

    /// Makes the faults strike the same packets in every run. Without it, the process draws a seed and reports it.
    pub fn seed(self, seed: u64) -> Self {
        self.option("seed", &seed.to_string())
    }

    /// Records every packet in this file, for Wireshark. A capture that is there already is added to.
    pub fn pcap(mut self, file: impl AsRef<Path>) -> Self {
        self.options.push(("pcap".to_owned(), file.as_ref().into()));
        self
    }

    /// Finds what passes only by luck. Default off.
    pub fn strict(self, on: bool) -> Self {
        self.switch("strict", on)
    }

    /// Takes a real device's limits: `connectx-6`, which is the default, `connectx-3`, `soft-roce`, or the path of a file
    /// with the output of `ibv_devinfo -v`.
    pub fn like(self, profile: &str) -> Self {
        self.option("like", profile)
    }

    /// Refuses to pin more memory than this, as the kernel would: a size such as `8MiB`, or `ulimit` for the process's
    /// own limit. Default unlimited.
    pub fn memlock(self, limit: &str) -> Self {
        self.option("memlock", limit)
    }

    /// The congestion controller: `none`, which is the default, `dcqcn`, `timely`, `hpcc`, or the path of a plug-in.
    pub fn cc(self, controller: &str) -> Self {
        Self { own_cc: None, ..self }.option("cc", controller)
    }

    /// A congestion controller of the program's own, in place of [`cc`](Self::cc).
    pub fn congestion_control(self, algorithm: impl CongestionControl) -> Self {
        Self { own_cc: Some(Cc::custom(algorithm)), ..self }
    }

    /// How lost packets are sent again: `go-back-n`, which is the default, or `irn` with a peer that chose it too.
    pub fn recovery(self, scheme: &str) -> Self {
        Self { own_recovery: None, ..self }.option("recovery", scheme)
    }

    /// A loss recovery of the program's own, in place of [`recovery`](Self::recovery).
    pub fn loss_recovery(self, scheme: impl LossRecovery) -> Self {
        Self { own_recovery: Some(Recovery::custom(scheme)), ..self }
    }

    /// The rate at which a congestion controller starts, and its most. Default `100Gbps`.
    pub fn line_rate(self, rate: &str) -> Self {
        self.option("line-rate", rate)
    }

    /// Asks for an ACK after so many packets, and for each message. By default it asks a few times in each window.
    pub fn ack_every(self, packets: u32) -> Self {
        self.option("ack-every", &packets.to_string())
    }

    /// As [`Device::open_default`], with these settings.
    ///
    /// ```
    /// use ferroce::Device;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/env.rs"));
    /// let device = Device::builder().device("soft").name("test0").open()?;
    /// assert_eq!(device.name(), "test0");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open(&self) -> Result<Device> {
        let config = self.config()?;
        let (wish, asked) = match (&self.device, std::env::var(VARIABLE)) {
            (Some(name), _) => (name.clone(), format!("the program asked for {name:?}")),
            (None, Ok(name)) => (name.clone(), format!("{VARIABLE} is {name:?}")),
            (None, Err(std::env::VarError::NotPresent)) => Default::default(),
            (None, Err(error)) => return Err(Error::invalid(format!("invalid {VARIABLE}: {error}"))),
        };
        let parsed = Wish::parse(&wish);
        let blame_variable = self.device.is_none() && !matches!(parsed, Ok(Wish::Auto));
        let choice = parsed.and_then(|wish| choose(wish, &config.names(), info::hardware)).map_err(|error| {
            if blame_variable { Error::new(error.errno(), format!("{asked}, but {}", error.reason())) } else { error }
        })?;
        let provider: Arc<dyn raw::Provider> = match choice.kind {
            DeviceKind::Soft => Arc::new(SoftDevice::open(&config, &choice.name)?),
            _ => Arc::new(VerbsDevice::open(&choice.name).map_err(info::open_error)?),
        };
        Device::new(provider, choice.kind, choice.port, choice.because.unwrap_or(asked).into())
    }

    /// As [`Device::list`], with these settings.
    ///
    /// ```
    /// use ferroce::{Device, DeviceKind};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/env.rs"));
    /// let devices = Device::builder().name("a").name("b").list()?;
    /// let soft = devices.iter().filter(|device| device.kind == DeviceKind::Soft);
    /// assert!(soft.map(|device| &device.name).eq(["a", "b"]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn list(&self) -> Result<Vec<DeviceInfo>> {
        let config = self.config()?;
        let mut devices = match info::hardware() {
            Err(none) if none.host_has_no_device() => Vec::new(),
            found => found.map_err(info::open_error)?,
        };
        devices.extend(config.names().iter().map(|name| DeviceInfo::soft(&config, name)));
        Ok(devices)
    }

    fn switch(self, name: &str, on: bool) -> Self {
        self.option(name, if on { "on" } else { "off" })
    }

    fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        self.options.iter().try_for_each(|(name, _)| config.reset(name))?;
        for (name, value) in &self.options {
            let not_text = || Error::invalid(format!("invalid --{name}: {value:?} is not UTF-8"));
            config.set(name, value.to_str().ok_or_else(not_text)?)?;
        }
        config.cc = self.own_cc.clone().unwrap_or(config.cc);
        config.recovery = self.own_recovery.clone().unwrap_or(config.recovery);
        if self.free_port {
            config.port = ferroce_soft::free_port()?;
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_of_the_soft_device_has_a_method() {
        let all = DeviceBuilder::default().link("udp").net("eth9").nics(1).link_layer("infiniband");
        let all = all.port(9).name("a").offload(false);
        let all = all.fault("loss=1%").seed(3).pcap("a.pcap").strict(true).like("connectx-3").memlock("8MiB");
        let all = all.cc("dcqcn").recovery("irn").line_rate("25Gbps").ack_every(4);
        let set: Vec<_> = all.options.iter().map(|(name, _)| name).collect();
        assert_eq!(set, ferroce_soft::OPTIONS.iter().map(|option| option.name).collect::<Vec<_>>());
        let config = all.name("b").config().unwrap();
        assert_eq!((config.port, config.offload, config.seed), (9, false, Some(3)));
        assert_eq!(config.names(), ["a", "b"]);
    }

    #[test]
    fn the_later_of_a_name_and_an_own_algorithm_holds() {
        use crate::transport::{Irn, Timely};
        let own =
            DeviceBuilder::default().cc("dcqcn").congestion_control(Timely::default()).loss_recovery(Irn::default());
        let chosen =
            |builder: &DeviceBuilder| builder.config().map(|config| format!("{} {}", config.cc, config.recovery));
        assert_eq!(chosen(&own).unwrap(), "custom custom");
        assert_eq!(chosen(&own.cc("hpcc").recovery("irn")).unwrap(), "hpcc irn");
    }
}
