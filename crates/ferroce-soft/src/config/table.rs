//! The one table of options, from which the flags, the variables and their help derive.

use super::values::{
    parse_ack_every, parse_interface, parse_link, parse_link_layer, parse_names, parse_nics, parse_path, parse_port,
    parse_seed, parse_switch, parse_text, show_flag, show_link_layer, show_optional, show_path,
};
use super::{Config, Faults, LinkKind, Parsed};
use crate::profile::{Memlock, Profile};
use crate::transport::{BaseRtt, Cc, LineRate, Multipath, Paths, Recovery};

/// How an option is given on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// With one value.
    Value,
    /// With a value that adds to the ones before. In the variable, commas separate the values.
    List,
    /// Alone, which means `on`, or as `--NAME=off`.
    Switch,
}

/// One device option.
#[derive(Debug)]
#[non_exhaustive]
pub struct DeviceOption {
    /// The flag without its dashes, and the builder's method.
    pub name: &'static str,
    /// The environment variable. Set but empty, it counts as unset.
    pub variable: &'static str,
    /// What stands for the value in a usage line.
    pub value_name: &'static str,
    /// One line of help.
    pub help: &'static str,
    /// How it is given on the command line.
    pub form: Form,
    pub(super) parse: fn(&mut Config, &str) -> Parsed,
    pub(super) show: fn(&Config) -> String,
    pub(super) reset: fn(&mut Config),
}

macro_rules! options {
    ($($name:literal, $variable:literal, $value_name:literal, $field:ident, $form:ident,
       $help:literal, $parse:expr, $show:expr;)*) => {
        &[$(DeviceOption {
            name: $name,
            variable: $variable,
            value_name: $value_name,
            help: $help,
            form: Form::$form,
            parse: |config, text| $parse(&mut config.$field, text),
            show: |config| $show(&config.$field),
            reset: |config| config.$field = Config::default().$field,
        },)*]
    };
}

/// Every device option.
pub static OPTIONS: &[DeviceOption] = options! {
    "link", "FERROCE_LINK", "auto|rings|udp", link, Value,
    "How to reach peers on this host: shared memory (auto or rings), or the wire [default: auto]",
    parse_link, |link: &LinkKind| format!("{link:?}").to_lowercase();

    "net", "FERROCE_NET", "IFACE", net, Value,
    "Open the device to other hosts through this interface; with a list, make a device for each [default: this host only]",
    parse_interface, show_optional;

    "nics", "FERROCE_NICS", "N", nics, Value,
    "How many independent devices there are [default: 1, or one for each interface of --net]",
    parse_nics, show_optional;

    "link-layer", "FERROCE_LINK_LAYER", "ethernet|infiniband", link_layer, Value,
    "Whether ports are addressed by GID, as with RoCE, or by LID [default: ethernet, or that of a --like file]",
    parse_link_layer, show_link_layer;

    "port", "FERROCE_PORT", "N", port, Value,
    "The UDP port, which every peer must use too [default: 4791]",
    parse_port, u16::to_string;

    "name", "FERROCE_NAME", "NAME", names, List,
    "The device's name; repeat it to name each of --nics, or to list one device under several [default: ferroce0]",
    parse_names, |names: &[String]| names.join(",");

    "offload", "FERROCE_OFFLOAD", "on|off", offload, Value,
    "Hand packets to the kernel in batches that it or the NIC segments [default: on]",
    parse_switch, |on: &bool| String::from(if *on { "on" } else { "off" });

    "fault", "FERROCE_FAULT", "FAULTS", fault, List,
    "Inject faults: loss=1%, reorder=1%, duplicate=1%, corrupt=0.1%, delay=200us, rate=1Gbps, \
     drop@read-response:2, fail@reg_mr:5, port-down=200ms@1s, qp-error@send:10, reset@1s, move-gid@1s",
    Faults::add, Faults::to_string;

    "seed", "FERROCE_SEED", "N", seed, Value,
    "Makes the faults strike the same packets in every run [default: drawn, and printed]",
    parse_seed, show_optional;

    "pcap", "FERROCE_PCAP", "FILE", pcap, Value,
    "Record every packet in this file, for Wireshark",
    parse_path, show_path;

    "strict", "FERROCE_STRICT", "on|off", strict, Switch,
    "Find what passes only by luck, and fail the run",
    parse_switch, show_flag;

    "like", "FERROCE_LIKE", "PROFILE|FILE", like, Value,
    "Take the limits of connectx-6, connectx-3, soft-roce, or a file with the output of `ibv_devinfo -v` \
     [default: connectx-6]",
    Profile::parse, Profile::to_string;

    "memlock", "FERROCE_MEMLOCK", "SIZE|ulimit", memlock, Value,
    "Refuse to pin more memory than this, as the kernel would [default: unlimited]",
    Memlock::parse, Memlock::to_string;

    "cc", "FERROCE_CC", "NAME|FILE", cc, Value,
    "The congestion controller: none, dcqcn, timely, hpcc, nscc, swift, credit, or the path of a plug-in. \
     Parameters follow, as in dcqcn,g=1/16 [default: none]",
    parse_text, Cc::to_string;

    "multipath", "FERROCE_MULTIPATH", "NAME|FILE", multipath, Value,
    "Spray packets over many paths, if the peer does too: none, oblivious, bitmap, reps, or the path of a plug-in. \
     Parameters follow, as for --cc [default: none]",
    parse_text, Multipath::to_string;

    "paths", "FERROCE_PATHS", "N", paths, Value,
    "How many paths --multipath chooses from [default: 64]",
    parse_text, Paths::to_string;

    "recovery", "FERROCE_RECOVERY", "go-back-n|irn", recovery, Value,
    "How lost packets are sent again; irn needs a peer that chose it too [default: go-back-n]",
    parse_text, Recovery::to_string;

    "line-rate", "FERROCE_LINE_RATE", "RATE", line_rate, Value,
    "The rate at which a congestion controller starts, and its most [default: 100Gbps]",
    parse_text, LineRate::to_string;

    "base-rtt", "FERROCE_BASE_RTT", "TIME", base_rtt, Value,
    "The idle network's round trip, to which nscc, swift, credit and the timers of --multipath are scaled [default: 200us]",
    parse_text, BaseRtt::to_string;

    "ack-every", "FERROCE_ACK_EVERY", "N", ack_every, Value,
    "Ask for an ACK after so many packets, and for each message, as a NIC does [default: a few times in each window]",
    parse_ack_every, show_optional;
};
