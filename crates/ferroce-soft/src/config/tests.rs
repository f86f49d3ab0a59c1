use super::*;

fn with(name: &str, value: &str) -> Result<Config> {
    let mut config = Config::default();
    config.set(name, value).map(|()| config)
}

fn from_pairs(pairs: &[(&str, String)]) -> Result<Config> {
    Config::from_variables(|wanted| pairs.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.into()))
}

#[test]
fn every_option_survives_the_environment() {
    let faults = "loss=0.0001%,corrupt=7.3%,delay=1.5ms,rate=2.5Gbps,drop@ack:2-,corrupt@cm-rtu:1-3,fail=EIO@reg_mr:5,\
                  port-down@0s,port-down=1.5s@packet:9,qp-error@post_send:3,move-gid=3@1ms,move-gid@write:1,reset@1s";
    let values = [
        "rings",
        "eth0,eth1",
        "2",
        "infiniband",
        "5000",
        "mlx5_0,mlx5_1",
        "off",
        faults,
        "0xff",
        "run.pcap",
        "on",
        "connectx-3",
        "8MiB",
        "dcqcn,g=1/16",
        "reps",
        "128",
        "irn",
        "25Gbps",
        "1ms",
        "4",
    ];
    assert_eq!(values.len(), OPTIONS.len());
    let mut config = Config::default();
    assert_eq!(from_pairs(&config.to_env()).unwrap(), config);
    for (option, value) in OPTIONS.iter().zip(values) {
        let before = config.clone();
        config.set(option.name, value).unwrap();
        assert_ne!(config, before, "{}", option.name);
        assert_eq!(from_pairs(&config.to_env()).unwrap(), config);
        assert_eq!(option.variable, format!("FERROCE_{}", option.name.to_uppercase().replace('-', "_")));
    }
    OPTIONS.iter().for_each(|option| config.reset(option.name).unwrap());
    assert_eq!(config, Config::default());
}

#[test]
fn values_are_read_as_people_type_them() {
    for (name, typed, plain) in [
        ("link", " UDP\r\n", "udp"),
        ("--Port", "\"5000\"", "5000"),
        ("net", "\u{feff}eth0\r", "eth0"),
        ("net", "eth0, eth1", "eth0,eth1"),
        ("link_layer", "IB", "infiniband"),
        ("offload", "False", "off"),
        ("name", "a, b,a,", "a,b"),
        ("seed", "0X10", "16"),
        ("fault", "Loss = 1 % , DELAY=0.2 ms,\r\n", "loss=1%,delay=200us"),
        ("fault", "loss=1e-2%;delay=200\u{b5}s", "loss=0.01%,delay=200usec"),
        ("fault", "loss=1/200", "loss=0.5%"),
        ("fault", "loss=0,delay=0", "none"),
        ("fault", "rate = 2.5 Gbit/s", "rate=2500mbps"),
        ("fault", "Loss @ READ_RESPONSE : 2 \u{2013} 4", "drop@read-response:2-4"),
        ("fault", "fail=enomem@ibv_reg_mr:5-5,fail@reg-mr:5", "fail@reg_mr:5"),
        ("fault", "PORT_DOWN=0.2 s @ 1 sec", "port-down=200ms@1s"),
    ] {
        assert_eq!(with(name, typed).unwrap(), with(name, plain).unwrap(), "{typed:?}");
    }
}

#[test]
fn a_value_in_layers_of_quotes_means_the_same_to_a_child() {
    for value in [r#"""eth0"""#, r#"' "eth0" '"#, "\"\u{feff}eth0\""] {
        assert_eq!(with("net", value).unwrap().net.as_deref(), Some("eth0"), "{value}");
    }
}

#[test]
fn repeatable_options_add_up() {
    let mut config = with("fault", "loss=1%,rate=1Gbps").unwrap();
    assert_eq!(config.names(), ["ferroce0"]);
    for (name, value) in [("name", "mlx5_0"), ("name", "mlx5_1"), ("fault", "reorder=2%,delay=200us")] {
        config.set(name, value).unwrap();
    }
    assert_eq!(config.names(), ["mlx5_0", "mlx5_1"]);
    assert_eq!(config.fault.to_string(), "loss=1%,reorder=2%,delay=200us,rate=1Gbps");
    for again in ["loss=2%", "reorder=0", "delay=1s", "rate=2Gbps"] {
        assert!(config.set("fault", again).unwrap_err().reason().contains("is given twice"), "{again}");
    }
}

#[test]
fn a_bad_value_is_named_and_changes_nothing() {
    for (name, value, says) in [
        ("prot", "1", "\"prot\" is not a device option; they are link, net, nics"),
        ("link", "tcp", "--link: \"tcp\" is not a link; use auto, rings or udp"),
        ("net", "", "such as eth0"),
        ("net", "eth0 eth1", "a network interface"),
        ("net", "eth0,eth0", "twice"),
        ("nics", "17", "from 1 to 16"),
        ("port", "0", "1 to 65535"),
        ("port", "65536", "1 to 65535"),
        ("name", "ok,../x", "\"../x\" is not a device name"),
        ("name", ",", "not a device name"),
        ("offload", "maybe", "neither on nor off"),
        ("seed", "-1", "not a seed"),
        ("fault", "", "no fault is named"),
        ("fault", "loss=1%,jitter=1%", "\"jitter\" is not a fault; the forms are loss=1%"),
        ("fault", "drop=1%", "at random, it is loss=1%"),
        ("fault", "loss=1% delay=1ms", "put a comma"),
        ("fault", "loss=1%@write:2", "takes no value"),
        ("fault", "delay=1ms@write:2", "takes no @"),
        ("fault", "rate=100", "needs a unit"),
        ("fault", "rate=100MB/s", "means bytes"),
        ("fault", "rate=0bps", "from 1kbps"),
        ("fault", "drop@read:2", "\"read\" is not a packet or a call; after the @"),
        ("fault", "drop@write", "counting from 1"),
        ("fault", "drop@write:0", "counting from 1"),
        ("fault", "drop@write:4-2", "counting from 1"),
        ("fault", "drop@write:2,4", "name the fault again"),
        ("fault", "drop@1s", "needs a packet"),
        ("fault", "drop@reg_mr:1", "needs a packet"),
        ("fault", "fail@send:1", "needs a call"),
        ("fault", "fail=EWHAT@reg_mr:1", "the errors ENOMEM"),
        ("fault", "port-down=200ms", "needs an @"),
        ("fault", "port-down=200@1s", "needs a unit"),
        ("fault", "qp-error@5", "needs a unit"),
        ("fault", "qp-error@send:1-", "no range"),
        ("fault", "move-gid=64@1s", "below 64"),
        ("pcap", "captures/", "not the name of a file"),
        ("fault", "loss=0.01", "percent sign"),
        ("fault", "loss=0,5%", "decimals with a point"),
        ("fault", "loss=101%", "0% to 100%"),
        ("fault", "loss=nan%", "0% to 100%"),
        ("fault", "loss=1e-9%", "finest"),
        ("fault", "loss=1%,LOSS=2%", "loss is given twice"),
        ("fault", "delay=200", "needs a unit"),
        ("fault", "delay=-1ms", "needs a time"),
        ("fault", "delay=1e30s", "longest time here is 10s"),
    ] {
        let mut config = Config::default();
        let error = config.set(name, value).unwrap_err();
        assert!(error.errno() == Errno::EINVAL && error.reason().contains(says), "{value:?}: {error}");
        assert_eq!(config, Config::default());
    }
    let error = from_pairs(&[("FERROCE_PORT", "x".to_owned())]).unwrap_err();
    assert!(error.reason().starts_with("invalid FERROCE_PORT: \"x\""), "{error}");
}
