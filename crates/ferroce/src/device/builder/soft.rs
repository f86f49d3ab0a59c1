//! The options of the soft device.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use ferroce_soft::Config;
use ferroce_soft::transport::{Cc, Multipath, Recovery};

use super::typed::{Fault, Like, Link, Setting};
use crate::transport::{CongestionControl, LoadBalancing, LossRecovery};
use crate::{DeviceBuilder, DeviceInfo, DeviceKind, Error, LinkLayer, PortInfo, Result};

#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    options: Vec<(String, OsString)>,
    free_port: bool,
    /// The program's own algorithms, which no text selects.
    own_cc: Option<Cc>,
    own_multipath: Option<Multipath>,
    own_recovery: Option<Recovery>,
}

/// These need the `soft` feature, which is on by default.
impl DeviceBuilder {
    /// Sets any option of the soft device by name, with its value as on the command line.
    pub fn option(mut self, name: &str, value: &str) -> Self {
        self.soft.options.push((name.to_owned(), value.into()));
        self
    }

    /// How to reach peers on this host: `auto` or `rings` for shared memory, or `udp` to always use the wire.
    pub fn link(self, link: impl Setting<Link>) -> Self {
        self.option("link", &link.text(""))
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
    pub fn link_layer(self, layer: impl Setting<LinkLayer>) -> Self {
        self.option("link-layer", &layer.text(""))
    }

    /// The UDP port, which every peer must use too. Default 4791.
    pub fn port(mut self, port: u16) -> Self {
        self.soft.free_port = false;
        self.option("port", &port.to_string())
    }

    /// Takes a UDP port that nothing uses, so that the device reaches only itself. For tests.
    pub fn free_port(mut self) -> Self {
        self.soft.free_port = true;
        self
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
    pub fn fault(self, faults: impl Setting<Fault>) -> Self {
        self.option("fault", &faults.text(""))
    }

    /// Makes the faults strike the same packets in every run. Without it, the process draws a seed and reports it.
    pub fn seed(self, seed: u64) -> Self {
        self.option("seed", &seed.to_string())
    }

    /// Records every packet in this file, for Wireshark. A capture that is there already is added to.
    pub fn pcap(mut self, file: impl AsRef<Path>) -> Self {
        self.soft.options.push(("pcap".to_owned(), file.as_ref().into()));
        self
    }

    /// Finds what passes only by luck. Default off.
    pub fn strict(self, on: bool) -> Self {
        self.switch("strict", on)
    }

    /// Takes a real device's limits: `connectx-6`, which is the default, `connectx-3`, `soft-roce`, or the path of a file
    /// with the output of `ibv_devinfo -v`.
    pub fn like(self, profile: impl Setting<Like>) -> Self {
        self.option("like", &profile.text(""))
    }

    /// Refuses to pin more memory than this, as the kernel would: bytes, a size such as `8MiB`, or
    /// `ulimit` for the process's
    /// own limit. Default unlimited.
    pub fn memlock(self, limit: impl Setting<u64>) -> Self {
        self.option("memlock", &limit.text("B"))
    }

    /// The congestion controller: `none`, which is the default, `dcqcn`, `timely`, `hpcc`, `nscc`, `swift`, `credit`,
    /// or the path of a plug-in.
    pub fn cc(mut self, controller: &str) -> Self {
        self.soft.own_cc = None;
        self.option("cc", controller)
    }

    /// A congestion controller of the program's own, in place of [`cc`](Self::cc).
    pub fn congestion_control(mut self, algorithm: impl CongestionControl) -> Self {
        self.soft.own_cc = Some(Cc::custom(algorithm));
        self
    }

    /// How a QP spreads its packets over paths: `none`, which is the default, `oblivious`, `bitmap`, `reps`, or the
    /// path of a plug-in. Parameters follow as `,key=value`.
    pub fn multipath(mut self, scheme: &str) -> Self {
        self.soft.own_multipath = None;
        self.option("multipath", scheme)
    }

    /// A load balancer of the program's own, in place of [`multipath`](Self::multipath).
    pub fn load_balancing(mut self, algorithm: impl LoadBalancing) -> Self {
        self.soft.own_multipath = Some(Multipath::custom(algorithm));
        self
    }

    /// How many paths, each a UDP source port, a multipath QP chooses among.
    pub fn paths(self, count: u16) -> Self {
        self.option("paths", &count.to_string())
    }

    /// How lost packets are sent again: `go-back-n`, which is the default, or `irn` with a peer that chose it too.
    pub fn recovery(mut self, scheme: &str) -> Self {
        self.soft.own_recovery = None;
        self.option("recovery", scheme)
    }

    /// A loss recovery of the program's own, in place of [`recovery`](Self::recovery).
    pub fn loss_recovery(mut self, scheme: impl LossRecovery) -> Self {
        self.soft.own_recovery = Some(Recovery::custom(scheme));
        self
    }

    /// The rate at which a congestion controller starts, and its most. In bits a second, or as text. Default `100Gbps`.
    pub fn line_rate(self, rate: impl Setting<u64>) -> Self {
        self.option("line-rate", &rate.text("bps"))
    }

    /// The round trip of an idle network, from which a congestion controller sizes its window.
    pub fn base_rtt(self, time: impl Setting<Duration>) -> Self {
        self.option("base-rtt", &time.text(""))
    }

    /// Asks for an ACK after so many packets, and for each message. By default it asks a few times in each window.
    pub fn ack_every(self, packets: u32) -> Self {
        self.option("ack-every", &packets.to_string())
    }

    fn switch(self, name: &str, on: bool) -> Self {
        self.option(name, if on { "on" } else { "off" })
    }
}

impl Settings {
    /// Describes the soft devices without starting them.
    pub(super) fn list(&self) -> Result<Vec<DeviceInfo>> {
        let config = self.config()?;
        let describe = |name: &String| {
            let found = ferroce_soft::describe(&config, name)
                .map(|found| (found.device, vec![PortInfo { number: 1, attr: found.port, gids: found.gids }]));
            DeviceInfo::new(name, DeviceKind::Soft, found.map_err(Error::from))
        };
        Ok(config.names().iter().map(describe).collect())
    }

    pub(super) fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        self.options.iter().try_for_each(|(name, _)| config.reset(name))?;
        for (name, value) in &self.options {
            let not_text = || Error::invalid(format!("invalid --{name}: {value:?} is not UTF-8"));
            config.set(name, value.to_str().ok_or_else(not_text)?)?;
        }
        config.cc = self.own_cc.clone().unwrap_or(config.cc);
        config.multipath = self.own_multipath.clone().unwrap_or(config.multipath);
        config.recovery = self.own_recovery.clone().unwrap_or(config.recovery);
        if self.free_port {
            config.port = ferroce_soft::free_port()?;
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_option_of_the_soft_device_has_a_method() {
        let all = DeviceBuilder::default().link("udp").net("eth9").nics(1).link_layer("infiniband");
        let all = all.port(9).name("a").offload(false);
        let all = all.fault("loss=1%").seed(3).pcap("a.pcap").strict(true).like("connectx-3").memlock("8MiB");
        let all = all.cc("dcqcn").multipath("reps").paths(8).recovery("irn").line_rate("25Gbps");
        let all = all.base_rtt(Duration::from_micros(20)).ack_every(4);
        let set: BTreeSet<_> = all.soft.options.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(set, ferroce_soft::OPTIONS.iter().map(|option| option.name).collect());
        let config = all.name("b").soft.config().unwrap();
        assert_eq!((config.port, config.offload, config.seed), (9, false, Some(3)));
        assert_eq!(config.names(), ["a", "b"]);
    }

    #[test]
    fn the_later_of_a_name_and_an_own_algorithm_holds() {
        use crate::transport::{Irn, Timely};
        let own =
            DeviceBuilder::default().cc("dcqcn").congestion_control(Timely::default()).loss_recovery(Irn::default());
        let chosen =
            |builder: &DeviceBuilder| builder.soft.config().map(|config| format!("{} {}", config.cc, config.recovery));
        assert_eq!(chosen(&own).unwrap(), "custom custom");
        assert_eq!(chosen(&own.cc("hpcc").recovery("irn")).unwrap(), "hpcc irn");
    }

    #[test]
    fn typed_values_mean_what_their_text_does() {
        use super::super::typed::Moment::{After, Packet, PostSend};
        let (second, base) = (Duration::from_secs(1), DeviceBuilder::default());
        let faults = [
            (Fault::Loss(0.07), "loss=7%"),
            (Fault::Reorder(0.000_001), "reorder=0.0001%"),
            (Fault::Duplicate(1.0), "duplicate=100%"),
            (Fault::Corrupt(0.5), "corrupt=50%"),
            (Fault::Delay(second / 5000), "delay=200us"),
            (Fault::Rate(1_000_000_000), "rate=1Gbps"),
            (Fault::PortDown { at: After(second), lasting: Some(second / 5) }, "port-down=200ms@1s"),
            (Fault::PortDown { at: Packet(9), lasting: None }, "port-down@packet:9"),
            (Fault::QpError(PostSend(3)), "qp-error@post_send:3"),
            (Fault::Reset(After(second)), "reset@1s"),
        ];
        let others = [
            (base.clone().link(Link::Udp).memlock(8 << 20), base.clone().link("udp").memlock("8MiB")),
            (base.clone().link_layer(LinkLayer::InfiniBand), base.clone().link_layer(&String::from("infiniband"))),
            (
                base.clone().like(Like::ConnectX3).line_rate(25_000_000_000),
                base.clone().like("connectx-3").line_rate("25Gbps"),
            ),
        ];
        let faults = faults.map(|(typed, text)| (base.clone().fault(typed), base.clone().fault(text)));
        for (typed, text) in faults.iter().chain(&others) {
            assert_eq!(typed.soft.config().unwrap(), text.soft.config().unwrap());
            assert_ne!(typed.soft.config().unwrap(), base.soft.config().unwrap());
        }
        assert!(base.fault(Fault::Loss(1.5)).soft.config().is_err());
    }
}
