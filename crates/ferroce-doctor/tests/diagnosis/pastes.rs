//! Pasted text of our own making.

use std::io;

use ferroce_doctor::input::{self, InputError};
use ferroce_doctor::report::Code::{self, *};
use ferroce_doctor::report::{Level, Verdict};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{expect, finding, judge};

fn ibstat(guid: u8, state: &str, physical: &str, layer: &str) -> String {
    format!(
        "CA 'mlx5_0'\n\tCA type: MT4119\n\tNumber of ports: 1\n\tNode GUID: 0x02000000000000{guid:02x}\n\tPort 1:\n\t\tState: {state}\n\
         \t\tPhysical state: {physical}\n\t\tRate: 25\n\t\tBase lid: 0\n\t\tSM lid: 0\n\t\tLink layer: {layer}\n"
    )
}

fn active() -> String {
    ibstat(1, "Active", "LinkUp", "Ethernet")
}

const LINK_LOCAL_GIDS: &str = "DEV\tPORT\tINDEX\tGID\t\tIPv4  \tVER\tDEV\n---\t----\t-----\t---\n\
    mlx5_0\t1\t0\tfe80:0000:0000:0000:0000:00ff:fe00:0001\t\t\tv1\tens1\n\
    mlx5_0\t1\t1\tfe80:0000:0000:0000:0000:00ff:fe00:0001\t\t\tv2\tens1\n";
const IPV4_GIDS: &str = "mlx5_0\t1\t2\t0000:0000:0000:0000:0000:ffff:c633:6401\t198.51.100.1  \tv1\tens1\n\
    mlx5_0\t1\t3\t0000:0000:0000:0000:0000:ffff:c633:6401\t198.51.100.1  \tv2\tens1\n";
const DEVINFO: &str = "hca_id:\tmlx5_1\n\ttransport:\t\t\tInfiniBand (0)\n\tvendor_id:\t\t\t0x02c9\n\tvendor_part_id:\t\t\t4129\n\
    \t\tport:\t1\n\t\t\tstate:\t\t\tPORT_ACTIVE (4)\n\t\t\tmax_mtu:\t\t4096 (5)\n\t\t\tactive_mtu:\t\t4096 (5)\n\
    \t\t\tlink_layer:\t\tEthernet\n\t\t\tphys_state:\t\tLINK_UP (5)\n\t\t\tGID[  0]:\t\tfe80::ff:fe00:2, RoCE v2\n\
    \t\t\tGID[  5]:\t\t::ffff:198.51.100.2, RoCE v2\n";
const IBSTATUS: &str = "Infiniband device 'mlx4_0' port 2 status:\n\tbase lid:\t 0xffff\n\tsm lid:\t\t 0x0\n\tstate:\t\t 2: INIT\n\
    \tphys state:\t 5: LinkUp\n\trate:\t\t 56 Gb/sec (4X FDR)\n\tlink_layer:\t InfiniBand\n";
const RDMA_LINK: &str = "link ibp1s0/1 subnet_prefix fe80:0000:0000:0000 lid 4 sm_lid 1 lmc 0 state ACTIVE physical_state LINK_UP\n\
    link rxe0/1 state DOWN physical_state POLLING netdev eth0\n";

fn everything() -> String {
    [&active(), LINK_LOCAL_GIDS, IPV4_GIDS, "n_gids_found=4\n", DEVINFO, IBSTATUS, RDMA_LINK].concat()
}

#[test]
fn several_commands_are_read_at_once() {
    let report = judge(everything());
    expect(&report, 0, &[NoSubnetManager]);
    let ports: Vec<_> = report
        .ports
        .iter()
        .map(|port| (port.device.as_str(), port.port.unwrap(), port.usable, port.gid_index))
        .collect();
    let expected = [
        ("mlx5_0", 1, true, Some(3)),
        ("mlx5_1", 1, true, Some(5)),
        ("mlx4_0", 2, false, None),
        ("ibp1s0", 1, true, None),
        ("rxe0", 1, false, None),
    ];
    assert_eq!(ports, expected);
    assert!(report.to_string().contains("mlx5_1: ConnectX-7"));
}

#[test]
fn mangled_text_reads_as_the_clean_text_does() {
    let clean = everything();
    let each = |change: &dyn Fn(&str) -> String| {
        clean.lines().map(|line| change(line) + "\n").collect::<String>().into_bytes()
    };
    let utf16 =
        |mark: &str, bytes: fn(u16) -> [u8; 2]| format!("{mark}{clean}").encode_utf16().flat_map(bytes).collect();
    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("no indentation", each(&|line| line.trim().into())),
        ("quoted twice", each(&|line| format!("> > {line}"))),
        ("backticks", each(&|line| format!("`{line}`"))),
        ("commented", each(&|line| format!("# {line}"))),
        ("bullets", each(&|line| format!("- **{}**", line.trim().replace('_', "\\_")))),
        ("time stamps", each(&|line| format!("2026-01-02T03:04:05.678Z {line}"))),
        ("colours", each(&|line| format!("\x1b[1;32m{line}\x1b[0m\x07"))),
        ("blank lines", each(&|line| format!("{line}\r\n\r"))),
        ("one line", clean.replace('\n', " ").into()),
        ("old Mac", clean.replace('\n', "\r").into()),
        ("JSON string", serde_json::to_vec(&clean).unwrap()),
        ("HTML", clean.replace('\'', "&#39;").replace('\t', "&nbsp;").replace('\n', "<br>").into()),
        ("typography", clean.replace('\'', "\u{2019}").replace('\t', "\u{a0}").replace(": ", "\u{ff1a}").into()),
        (
            "Windows-1252",
            clean
                .bytes()
                .map(|byte| match byte {
                    b'\'' => 0x92,
                    b'\t' => 0xa0,
                    byte => byte,
                })
                .collect(),
        ),
        ("other languages", format!("\u{feff}网卡状态如下：\nПорт не работает\n```\n{clean}```\nGrüße").into()),
        ("UTF-16LE", utf16("\u{feff}", u16::to_le_bytes)),
        ("UTF-16BE", utf16("\u{feff}", u16::to_be_bytes)),
        ("UTF-16 without a mark", utf16("", u16::to_le_bytes)),
    ];
    let expected = input::read(clean.as_bytes()).unwrap();
    for (name, bytes) in forms {
        assert_eq!(input::read(bytes.as_slice()).unwrap(), expected, "{name}");
    }
}

#[test]
fn fragments_are_judged_as_far_as_they_go() {
    expect(&judge("State: Down\nPhysical state: Polling"), 1, &[NoLink]);
    expect(&judge("CA 'mlx5_0'\n...\n  State: Initializing\n..."), 1, &[PortNotConfigured]);
    let filtered =
        judge("$ ibstat | grep -i state\nState: Down\nPhysical state: Polling\nState: Active\nPhysical state: LinkUp");
    expect(&filtered, 0, &[]);
    assert_eq!(filtered.ports.len(), 2);
    assert_eq!(judge(format!("{}\nYesterday the state: down, port 2: nothing", active())), judge(active()));
}

#[test]
fn a_lone_state_counts_where_it_can_only_be_a_port_s() {
    for text in ["state: PORT_DOWN (1)", "state: 1: DOWN", "$ ibstat | grep State\nState: Down"] {
        expect(&judge(text), 1, &[PortDown]);
    }
    expect(&judge("hca_id: mlx4_0\nstate: PORT_DOWN (1)\nstate: PORT_ACTIVE (4)"), 0, &[]);
    expect(&judge("$ ibv_devices\n  device    node GUID\n  ------   ----------------\n"), 1, &[NoDeviceListed]);
}

#[test]
fn mlxlink_neither_adds_a_port_nor_changes_one() {
    let fields = "State            : Active\nPhysical state   : LinkUp\nSpeed            : IB-EDR\n";
    let waiting = ibstat(1, "Initializing", "LinkUp", "InfiniBand");
    for mlxlink in [
        format!("$ sudo mstlink -d mlx5_0\nOperational Info\n----------------\n{fields}"),
        format!("Operational Info\n{}", fields.replace(" :", ":").replace("  ", "")),
        format!("# mlxlink -d mlx5_0 | grep -i state\n{fields}"),
        fields.to_owned(),
    ] {
        for ports in [waiting.as_str(), IBSTATUS, "link mlx5_0/1 state INIT physical_state LINK_UP\n"] {
            assert_eq!(judge([ports, &mlxlink].concat()), judge(ports), "{ports}{mlxlink}");
            assert_eq!(judge([&mlxlink, ports].concat()), judge(ports), "{mlxlink}{ports}");
        }
    }
    // French typography puts a space before every colon.
    assert_eq!(judge(waiting.replace(':', " :")), judge(waiting));
}

#[test]
fn rdma_link_is_read_wrapped_numbered_or_as_indented_json() {
    let plain = judge(RDMA_LINK);
    assert_eq!(judge(RDMA_LINK.replace(" state", "\nstate").replace("physical_state ", "physical_state\n")), plain);
    assert_eq!(judge(RDMA_LINK.replace("link ", "1/1: ").replace("/1 ", "/1: ")), plain);
    let json =
        "[ {\n \"ifname\": \"rxe0\",\n \"port\": 1,\n \"state\": \"DOWN\",\n \"physical_state\": \"POLLING\"\n} ]";
    expect(&judge(json), 1, &[NoLink]);
}

#[test]
fn a_test_s_own_header_shows_its_port_and_gid() {
    let header = " Dual-port : OFF\t\tDevice : mlx5_0\n Link type : Ethernet\n GID index : 1\n";
    assert_eq!(judge(header).verdict, Verdict::Usable);
    expect(&judge([LINK_LOCAL_GIDS, IPV4_GIDS, header].concat()), 0, &[GidIndexWrong]);
    let failed =
        format!("{header} GID: 254:128:00:00:00:00:00:00:00:00:00:255:254:00:00:01\n Failed status 12: wr_id 0");
    expect(&judge(failed), 1, &[GidIndexWrong, PeerSilent]);
    expect(&judge("local address:  LID 0x0000, QPN 0x000011, PSN 0x017d96, GID ::"), 0, &[GidIndexWrong]);
}

#[test]
fn a_later_gid_table_replaces_an_earlier_one() {
    expect(&judge([LINK_LOCAL_GIDS, IPV4_GIDS, LINK_LOCAL_GIDS, "n_gids_found=2"].concat()), 1, &[NoAddress]);
    expect(&judge([LINK_LOCAL_GIDS, LINK_LOCAL_GIDS, IPV4_GIDS].concat()), 0, &[]);
}

#[test]
fn only_a_whole_gid_table_shows_a_missing_address() {
    expect(&judge(format!("{LINK_LOCAL_GIDS}n_gids_found=2")), 1, &[NoAddress]);
    for cut in [
        LINK_LOCAL_GIDS.to_owned(),
        format!("{}$ show_gids\n{LINK_LOCAL_GIDS}$ uname\n", active()),
        LINK_LOCAL_GIDS.lines().skip(2).collect::<Vec<_>>().join("\n"),
        format!("{LINK_LOCAL_GIDS}..."),
        format!("{LINK_LOCAL_GIDS}n_gids_found=4"),
        format!("$ show_gids | head -4\n{LINK_LOCAL_GIDS}"),
    ] {
        expect(&judge(cut), 0, &[]);
    }
    assert!(judge(active() + LINK_LOCAL_GIDS).next.unwrap().starts_with("show_gids"));
    assert_eq!(judge([LINK_LOCAL_GIDS, IPV4_GIDS].concat()).verdict, Verdict::NoFaultShown);
    expect(&judge(format!("{}{DEVINFO}$ show_gids mlx5_0\nn_gids_found=0", active())), 0, &[]);
}

#[test]
fn ibv_devinfo_s_gid_table_is_whole_only_if_something_closes_it() {
    let first_rows = DEVINFO.split_once("\t\t\tGID[  5]").unwrap().0;
    for end in ["", "```\n", "\nWhat is wrong here?\n\n"] {
        expect(&judge([first_rows, end].concat()), 0, &[NoAddress]);
    }
    for end in ["\n", "$ uname\n", "hca_id: mlx5_2\n", "port: 2\n"] {
        expect(&judge([LINK_LOCAL_GIDS, first_rows, end].concat()), 1, &[NoAddress]);
    }
    expect(&judge([first_rows, "...\n"].concat()), 0, &[]);
    let chosen = format!("NCCL_IB_GID_INDEX=7\n{DEVINFO}");
    expect(&judge(&chosen), 0, &[]);
    expect(&judge(chosen + "\n"), 0, &[GidIndexWrong]);
}

#[test]
fn general_tools_add_to_the_picture() {
    let down = "link mlx5_0/1 state DOWN physical_state DISABLED netdev ens1\n";
    expect(&judge(format!("{down}4: ens1: <BROADCAST,MULTICAST> mtu 1500 qdisc noop state DOWN")), 1, &[PortDisabled]);
    expect(&judge(format!("{down}4: ens1: <NO-CARRIER,BROADCAST,UP> mtu 1500 qdisc mq state DOWN")), 1, &[NoLink]);
    let moved = "4: ens1: <UP,LOWER_UP> mtu 4200\n    inet 198.51.100.7/24 scope global ens1";
    expect(&judge([LINK_LOCAL_GIDS, IPV4_GIDS, "n_gids_found=4\n", moved].concat()), 1, &[GidStale]);
    expect(&judge([LINK_LOCAL_GIDS, IPV4_GIDS, moved].concat()), 0, &[GidStale]);
    expect(&judge(format!("{}$ ulimit -l\n64\nCouldn't allocate MR", active())), 1, &[MemlockLow]);
    expect(&judge([LINK_LOCAL_GIDS, IPV4_GIDS, "export NCCL_IB_GID_INDEX=2"].concat()), 0, &[GidIndexWrong]);
    let json =
        r#"[{"ifindex":0,"ifname":"mlx5_0","port":1,"state":"DOWN","physical_state":"DISABLED","netdev":"ens1"}]"#;
    assert_eq!(judge(json), judge(down));
}

#[test]
fn a_pasted_memlock_limit_is_a_fault_only_where_it_is_shown_to_apply() {
    for limit in [
        "[root@a ~]# ulimit -l\n32\n",
        "$ ulimit -l\n32\n",
        "max locked memory (kbytes, -l) 32\n",
        "Max locked memory 32768 32768 bytes\n",
    ] {
        expect(&judge(active() + limit), 0, &[MemlockLow]);
        for proof in ["Couldn't allocate MR\n", "libibverbs: Warning: RLIMIT_MEMLOCK is 32768 bytes.\n"] {
            expect(&judge(active() + limit + proof), 1, &[MemlockLow]);
            expect(&judge(active() + proof + limit), 1, &[MemlockLow]);
        }
    }
}

#[test]
fn a_firewall_rule_is_read_with_its_action() {
    let soft_roce = "link rxe0/1 state ACTIVE physical_state LINK_UP netdev eth0\n";
    for rule in [
        "4791/tcp ALLOW Anywhere\n4791/udp DENY Anywhere",
        "4791/tcp ALLOW Anywhere 4791/udp (v6) REJECT IN Anywhere (v6)",
        "4791 DENY Anywhere",
        "$ sudo ufw deny 4791/udp && sudo ufw allow 22",
        "ufw reject proto udp to any port 4791",
        "-A INPUT -p udp -m udp --dport 4791 -j DROP",
        "DROP udp -- 0.0.0.0/0 0.0.0.0/0 udp dpt:4791",
        "udp dport 4791 counter packets 3 bytes 180 drop",
        "rule port port=\"4791\" protocol=\"udp\" reject",
    ] {
        expect(&judge([soft_roce, rule].concat()), 1, &[FirewallBlocksUdp]);
        expect(&judge(active() + rule), 0, &[FirewallBlocksUdp]);
        expect(&judge(rule), 0, &[FirewallBlocksUdp]);
    }
    for partial in [
        "4791/udp DENY 198.51.100.9",
        "4791/udp ALLOW 198.51.100.0/24\n4791/udp DENY Anywhere",
        "iptables -A INPUT -i eth1 -p udp --dport 4791 -j DROP",
    ] {
        expect(&judge([soft_roce, partial].concat()), 0, &[FirewallBlocksUdp]);
    }
    for harmless in [
        "4791/udp ALLOW Anywhere\n4791/tcp DENY Anywhere",
        "4791/tcp DENY Anywhere",
        "ufw allow 4791/udp; ufw deny 23",
        "4791/udp DENY Anywhere\n$ sudo ufw delete deny 4791/udp",
        "iptables -D INPUT -p udp --dport 4791 -j DROP",
        "Do UDP 4791 packets drop? Process 4791 saw a drop.",
    ] {
        expect(&judge([soft_roce, harmless].concat()), 0, &[]);
    }
    expect(&judge("ufw allow 4791/tcp\nfirewall-cmd --remove-port=4791/udp"), 0, &[FirewallTcpOnly]);
}

#[test]
fn two_hosts_are_judged_apart() {
    let down = ibstat(2, "Down", "Polling", "Ethernet");
    let labelled = |host: &str, text: &str| text.lines().map(|line| format!("{host}: {line}\n")).collect::<String>();
    for (text, host) in [
        (format!("root@a:~# ibstat\n{down}[me@b ~]$ ibstat\n{}", active()), "a"),
        (format!("Server:\n{}Client:\n{down}", active()), "host 2"),
        (labelled("n1", &active()) + &labelled("n2", &down), "n2"),
    ] {
        let report = judge(text);
        expect(&report, 1, &[NoLink]);
        assert_eq!(finding(&report, NoLink).host.as_deref(), Some(host));
        assert_eq!(report.to_string().matches("ConnectX-5").count(), 2);
    }
    expect(&judge(active() + &ibstat(2, "Active", "LinkUp", "InfiniBand")), 0, &[LinkLayerMismatch]);
    expect(
        &judge(format!("me@a$ x\n{DEVINFO}me@b$ x\n{}", DEVINFO.replace("4096 (5)", "1024 (3)"))),
        0,
        &[MtuMismatch],
    );
    // The same device twice is before and after.
    expect(&judge(ibstat(1, "Down", "Polling", "Ethernet") + &active()), 0, &[]);
}

#[test]
fn well_known_errors_are_explained() {
    let cases: &[(&str, u8, Code)] = &[
        ("Failed to open NETLINK_RDMA socket", 1, KernelNoRdma),
        ("modprobe: FATAL: Module rdma_rxe not found in directory /lib/modules/6.8.0-1012-aws", 1, ModuleNotInstalled),
        ("[ 12.3] mlx5_ib: disagrees about version of symbol ib_umem_get", 1, OfedOtherKernel),
        ("Failed to get IB devices list: Function not implemented", 1, UverbsMissing),
        ("rdma_create_event_channel: No such device", 1, CmMissing),
        (
            "./app: error while loading shared libraries: libibverbs.so.1: cannot open shared object file",
            1,
            LibraryMissing,
        ),
        (
            "libibverbs: Warning: no userspace device-specific driver found for /sys/class/infiniband_verbs/uverbs0",
            1,
            ProviderMissing,
        ),
        (
            "libibverbs: Warning: couldn't load driver 'librxe-rdmav25.so': no such file\nNo IB devices found",
            1,
            ProviderMismatch,
        ),
        (
            "libibverbs: Warning: Driver rxe does not support the kernel ABI of 1 (supports 2 to 2) for device rxe0",
            1,
            ProviderMismatch,
        ),
        ("Failed to open device", 1, NodeDenied),
        (" Did not detect devices\n Unable to find the Infiniband/RoCE device", 1, NoDeviceListed),
        ("IB device mlx5_9 not found\n Unable to find the Infiniband/RoCE device", 0, NoSuchDevice),
        (
            " Port number 1 state is Down\n Couldn't set the link layer\n Couldn't get context for the device",
            1,
            PortDown,
        ),
        ("libibverbs: Warning: RLIMIT_MEMLOCK is 32768 bytes.", 1, MemlockLow),
        ("Couldn't allocate MR\nfailed to create mr", 1, RegistrationFailed),
        (" Found Incompatibility issue with GID types.", 1, RoceVersionMismatch),
        ("Failed to modify QP 263 to RTR\n Unable to Connect the HCA's through the link", 1, ConnectFailed),
        ("cma event RDMA_CM_EVENT_ADDR_ERROR, error -19", 1, NoRoute),
        (" Completion with error at client\n Failed status 12: wr_id 0 syndrom 0x81", 1, PeerSilent),
        ("Failed status transport retry counter exceeded (12) for wr_id 2", 1, PeerSilent),
        ("NCCL WARN NET/IB : Got completion from peer 198.51.100.2<4711> with error 12, opcode 0", 1, PeerSilent),
        ("Failed status 10: wr_id 0 syndrom 0x88", 0, CompletionError),
        ("Couldn't connect to 198.51.100.2:18515", 0, NoServer),
        ("sudo ufw allow 4791/tcp", 0, FirewallTcpOnly),
        ("iptables -A INPUT -p tcp --dport 4791 -j ACCEPT", 0, FirewallTcpOnly),
        ("interfaces = \"198.51.100.1;capability=RSS,capability=RDMA,speed=40000000000\"", 0, SmbDirectNeedsKsmbd),
    ];
    for (text, status, code) in cases {
        expect(&judge(text), *status, &[*code]);
    }
}

#[test]
fn errors_are_weighed_against_the_rest() {
    expect(&judge(format!("libibverbs: Warning: couldn't load driver 'libvmw_pvrdma-rdmav34.so'\n{DEVINFO}")), 0, &[]);
    expect(&judge(format!("{}ufw allow 4791/tcp\nufw allow 4791/udp", active())), 0, &[]);
    expect(&judge(format!("{}$ ibv_devinfo\nNo IB devices found", active())), 1, &[NoDeviceListed]);
    let report = judge(format!("{LINK_LOCAL_GIDS}n_gids_found=2\nFailed to modify QP to RTR"));
    expect(&report, 1, &[NoAddress]);
    assert_eq!(finding(&report, ConnectFailed).level, Level::Note);
}

#[test]
fn unreadable_input_is_refused_with_the_reason() {
    for text in
        ["", " \n", "my RDMA is broken, state: down", "Port 1: eth0\nState: running\nrate: 5", "\x7fELF\x02\x01"]
    {
        let message = input::read(text.as_bytes()).unwrap_err().to_string();
        assert!(
            ["ibstat", "ibv_devinfo", "show_gids", "rdma link"].iter().all(|command| message.contains(command)),
            "{message}"
        );
    }
    assert!(matches!(input::read(io::repeat(b'a')), Err(InputError::TooLarge)));
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Config::default() })]

    #[test]
    fn shuffled_and_damaged_text_never_panics_or_prints_control_characters(
        lines in Just(everything().lines().map(str::to_owned).collect::<Vec<_>>()).prop_shuffle(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..40),
    ) {
        let mut bytes = lines.join("\n").into_bytes();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        let text = anstream::adapter::strip_str(&judge(&bytes).to_string()).to_string() + &judge(&bytes).to_json();
        prop_assert!(text.chars().all(|c| c == '\n' || !c.is_control()) && !text.contains("\\u00"), "seed 8");
    }
}
