//! The device as a program finds it: by its libraries and by its files.

use crate::Sandbox;

/// Loads the library as NCCL does, prints each device's name, and opens the first.
const CLIENT: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
int main(void) {
    if (dlerror()) return 10;
    void *verbs = dlopen("libibverbs.so", RTLD_NOW);
    if (!verbs || !dlsym(verbs, "ferroce_stand_in") || !dlopen("librdmacm.so.1", RTLD_NOW)) return 11;
    if (!dlvsym(verbs, "verbs_register_driver_34", "IBVERBS_PRIVATE_34")) return 12;
    if (!dlvsym(verbs, "ibv_query_gid_type", "IBVERBS_PRIVATE_65")) return 13;
    if (dlvsym(verbs, "ibv_open_device", "IBVERBS_1.5")) return 14;
    void **(*list)(int *) = dlvsym(verbs, "ibv_get_device_list", "IBVERBS_1.1");
    const char *(*name)(void *) = dlsym(verbs, "ibv_get_device_name");
    void *(*open)(void *) = dlsym(verbs, "ibv_open_device");
    void **devices = list(NULL);
    for (void **device = devices; *device; device++) puts(name(*device));
    return open(*devices) ? dlclose(verbs) : 20;
}"#;

fn with_client() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile("client", "-ldl", CLIENT);
    sandbox
}

#[test]
fn a_program_finds_the_named_devices_through_dlopen() {
    let sandbox = with_client();
    assert_eq!(sandbox.prints(r#""$F" run -- ./client"#), "ferroce0\n");
    assert_eq!(sandbox.prints(r#""$F" run --name mlx5_0 --name mlx5_1 -- ./client"#), "mlx5_0\nmlx5_1\n");
    assert_eq!(sandbox.prints(r#""$F" run -- env -u LD_PRELOAD ./client"#), "ferroce0\n");
}

#[test]
fn a_taken_port_is_explained_to_those_who_need_it() {
    let sandbox = with_client();
    let taken = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    sandbox.explains(&format!(r#""$F" run --port {port} -- ./client"#), 20, &port.to_string());
    sandbox.prints(&format!(r#""$F" run --port {port} -- ls /sys/class/infiniband"#));
}

#[test]
fn a_run_without_traffic_fails_only_if_traffic_was_expected() {
    let sandbox = with_client();
    sandbox.explains(r#""$F" run --expect-traffic -- true"#, 1, "no process opened it");
    sandbox.explains(r#""$F" run --expect-traffic -- ./client"#, 1, "no queue pair was created");
    let failed = sandbox.shell(r#""$F" run --expect-traffic -- sh -c 'exit 5'"#);
    assert_eq!((failed.status.code(), failed.stderr.as_str()), (Some(5), ""));

    let report = sandbox.prints(r#""$F" run --report out.json -- sh -c './client; ./client' >/dev/null; cat out.json"#);
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!([&report["version"], &report["exit_code"], &report["counters"]["sent_pkts"]], [1, 0, 0]);
    let processes = report["processes"].as_array().unwrap();
    assert_eq!(processes.len(), 2);
    assert_eq!([&processes[1]["program"], &processes[1]["devices"][0]["name"]], ["client", "ferroce0"]);
}

#[test]
fn a_shell_script_walks_the_gid_table() {
    let script = r#"
        for port in /sys/class/infiniband/*/ports/*; do
            for index in 0 1 3; do
                echo $port $(cat $port/state $port/gids/$index $port/gid_attrs/types/$index $port/gid_attrs/ndevs/$index)
            done | uniq
        done
        cd /sys/class/infiniband_verbs/uverbs1 && cat ibdev && ls device/net
        [ -c /dev/infiniband/uverbs1 ] && [ -w //dev/./infiniband/rdma_cm ] && [ ! -e /dev/infiniband/uverbs2 ]"#;
    let entry = "ports/1 4: ACTIVE 0000:0000:0000:0000:0000:ffff:7f00:0001 RoCE v2 lo";
    let expected = format!("/sys/class/infiniband/a/{entry}\n/sys/class/infiniband/b/{entry}\nb\nlo\n");
    assert_eq!(Sandbox::new().prints(&format!(r#""$F" run --name a,b -- sh -c '{script}'"#)), expected);
}

#[test]
fn glob_and_fopen_see_the_device() {
    let sandbox = Sandbox::new();
    let source = r#"
        #include <glob.h>
        #include <stdio.h>
        int main(void) {
            glob_t found;
            char line[64];
            if (glob("/sys/class/infiniband/*/ports/*/link_layer", 0, NULL, &found)) return 1;
            printf("%s %s", found.gl_pathv[0], fgets(line, sizeof line, fopen(found.gl_pathv[0], "r")));
        }"#;
    sandbox.compile("glob", "", source);
    assert_eq!(sandbox.prints(r#""$F" run -- ./glob"#), "/sys/class/infiniband/ferroce0/ports/1/link_layer Ethernet\n");
}

#[test]
fn other_paths_are_left_alone() {
    let sandbox = Sandbox::new();
    let script = "umask 22; rm -rf dev; mkdir -p dev/infiniband; touch dev/infiniband/mine; \
                  stat -c %a dev/infiniband/*; ls /sys/class; realpath dev/..";
    assert_eq!(sandbox.prints(&format!(r#""$F" run -- sh -c '{script}'"#)), sandbox.prints(script));
}

#[test]
fn lid_local_is_switched_by_the_same_words_inside_a_run_as_before_it() {
    let sandbox = Sandbox::new();
    let source = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        #define VERB(name) ((void *(*)(void *, void *))dlsym(RTLD_DEFAULT, name))
        int main(void) {
            struct { long grh[3]; short dlid; char sl, path_bits, rate, is_global, port; } path = {.dlid = 1, .port = 1};
            void **devices = VERB("ibv_get_device_list")(NULL, NULL);
            void *pd = VERB("ibv_alloc_pd")(VERB("ibv_open_device")(*devices, NULL), NULL);
            puts(VERB("ibv_create_ah")(pd, &path) ? "on" : "off");
        }"#;
    sandbox.compile("by-lid", "-ldl", source);
    for (value, expected) in [("on", "on\n"), ("1", "on\n"), ("0", "off\n"), ("", "off\n")] {
        let setting = format!("env FERROCE_LID_LOCAL={value}");
        assert_eq!(sandbox.prints(&format!(r#"{setting} "$F" run --quiet -- ./by-lid"#)), expected);
        assert_eq!(sandbox.prints(&format!(r#""$F" run --quiet -- {setting} ./by-lid"#)), expected);
    }
}

#[test]
fn a_profile_saved_by_powershell_is_read() {
    let sandbox = Sandbox::new();
    let text = include_str!("soft-roce.txt");
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::fs::write(sandbox.path("plain"), text).unwrap();
    std::fs::write(sandbox.path("wide"), utf16).unwrap();
    let limits = |file| sandbox.prints(&format!("FERROCE_LIKE={file} $F run -- sh -c 'echo $FERROCE_LIKE' 2>notes"));
    assert!(limits("plain").contains("max_sge=32"));
    assert_eq!(limits("wide"), limits("plain"));
}
