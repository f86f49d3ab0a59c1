//! The flags, C symbols and JSON fields that the manual of 0.1.0 shows are still there. The files beside this list them.
//!
//! Remove a line only together with an upgrade step in docs/changelog.md. At a release, add what its manual adds.

use std::collections::BTreeSet;
use std::fs;

use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, Object, ObjectSymbol};
use serde_json::Value;

use crate::Sandbox;

fn assert_kept(released: &str, present: &BTreeSet<String>) {
    let gone: Vec<_> = released.lines().filter(|line| !present.contains(*line)).collect();
    assert!(gone.is_empty(), "a released manual shows these: {gone:#?}");
}

/// The entries of a help text that are not continuation lines, as the entry's name and all of its text.
fn entries<'a>(help: impl Iterator<Item = &'a str>) -> Vec<(&'a str, String)> {
    let mut entries: Vec<(_, String)> = Vec::new();
    for line in help.filter(|line| line.starts_with("  ")) {
        match entries.last_mut() {
            Some((_, text)) if line.starts_with("        ") => *text += line,
            _ => entries.push((line.trim().split("  ").next().unwrap(), line.into())),
        }
    }
    entries
}

#[test]
fn commands_flags_and_variables() {
    let sandbox = Sandbox::new();
    let mut lines = BTreeSet::new();
    let overview = sandbox.prints("$F -h");
    for (command, _) in entries(overview.lines().take_while(|line| *line != "Options:")) {
        if command == "help" {
            continue;
        }
        let help = sandbox.prints(&format!("unset FERROCE_PORT; $F {command} -h"));
        for (argument, text) in entries(help.lines()) {
            let Some(flag) = argument.split([' ', '[', '=']).find(|word| word.starts_with("--")) else {
                continue;
            };
            lines.insert(format!("{command} {flag}"));
            // Variables and possible values stand in tags such as `[env: FERROCE_PORT]`.
            for (_, values) in text.split('[').filter_map(|tag| tag.split_once(']')?.0.split_once(": ")) {
                lines.extend(values.trim_end_matches('=').split(", ").map(|value| format!("{command} {flag} {value}")));
            }
        }
    }
    assert_kept(include_str!("commands.txt"), &lines);
}

#[test]
fn c_symbols() {
    let sandbox = Sandbox::new();
    let mut lines = BTreeSet::new();
    for path in sandbox.prints("$F run -- printenv LD_PRELOAD").trim().split([':', ' ']) {
        let Some(library) = ["libibverbs.so.1", "librdmacm.so.1"].into_iter().find(|name| path.ends_with(name)) else {
            continue;
        };
        let bytes = fs::read(path).unwrap();
        let (file, endian) = (ElfFile64::<Endianness>::parse(&*bytes).unwrap(), Endianness::default());
        let versions = file.elf_section_table().versions(endian, &*bytes).unwrap().unwrap();
        for symbol in file.dynamic_symbols().filter(|symbol| !symbol.elf_symbol().is_undefined(endian)) {
            let version = versions.version(versions.version_index(endian, symbol.index()).index()).unwrap();
            let version = version.map_or("".into(), |version| String::from_utf8_lossy(version.name()));
            lines.insert(format!("{library} {} {version}", symbol.name().unwrap()).trim_end().into());
        }
    }
    assert_kept(include_str!("symbols.txt"), &lines);
}

fn add_fields(path: &str, value: &Value, lines: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| add_fields(&format!("{path}[]"), item, lines)),
        Value::Object(fields) => {
            for (name, value) in fields {
                let path = format!("{path}.{name}");
                add_fields(&path, value, lines);
                lines.insert(path);
            }
        }
        _ => {}
    }
}

#[test]
fn json_fields() {
    let sandbox = Sandbox::new();
    let scenario = r#"version = 1
        topology = { kind = "star", hosts = 3 }
        workload = { kind = "poisson", load = "50%", sizes = "10KB", stop = "50us" }"#;
    fs::write(sandbox.path("scenario.toml"), scenario).unwrap();
    let perf = "$F perf --device soft --size 8 --iters 10 --json";

    let mut lines = BTreeSet::new();
    for (output, script) in [
        ("devices ", "$F devices --json".into()),
        ("doctor ", "echo link mlx5_0/1 state DOWN physical_state DISABLED netdev ens1 | $F doctor --json -".into()),
        ("perf ", format!("{perf} send-lat")),
        ("perf ", format!("{perf} send-bw")),
        ("run ", format!("$F run --report r.json -- {perf} send-bw >&2; cat r.json")),
        ("run ", "$F run --report r.json --expect-traffic -- true; cat r.json".into()),
        ("sim ", "$F sim --json scenario.toml".into()),
    ] {
        let outcome = sandbox.shell(&script);
        let json = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{script}: {outcome:?}"));
        add_fields(output, &json, &mut lines);
    }
    assert_kept(include_str!("json.txt"), &lines);
}
