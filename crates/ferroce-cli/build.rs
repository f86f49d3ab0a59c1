//! Builds the shared library that `ferroce run` gives to programs, for the binary to carry.
//!
//! `cargo install` installs binaries only, and stable cargo cannot depend on a `cdylib`. So this
//! runs a second, offline cargo on a crate whose one dependency is `ferroce-shim`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(variable("OUT_DIR"));
    let shim = PathBuf::from(variable("DEP_FERROCE_SHIM_ROOT"));
    // Clippy has an output directory of its own, and makes no binary.
    let library = if cfg!(clippy) { Vec::new() } else { build_library(&shim, &out)? };

    // All that decides the installed files goes into their directory's name.
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    for stub_writer in ["src/run/cache.rs", "src/run/stub.rs", "src/run/symbols.rs"] {
        read_input(Path::new(stub_writer))?.hash(&mut hasher);
    }
    for (name, module) in [("verbs", "src"), ("rdmacm", "src/rdmacm"), ("paths", "src/view")] {
        let list = read_input(&shim.join(module).join("symbols.txt"))?;
        list.hash(&mut hasher);
        fs::write(out.join(name).with_extension("txt"), list)?;
    }
    println!("cargo::rustc-env=FERROCE_LIBRARY_ID={:016x}", hasher.finish());
    fs::write(out.join("library.so"), library)
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("cargo did not set {name}: {error}"))
}

fn read_input(path: &Path) -> io::Result<Vec<u8>> {
    println!("cargo::rerun-if-changed={}", path.display());
    fs::read(path)
}

fn build_library(shim: &Path, out: &Path) -> io::Result<Vec<u8>> {
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    // OUT_DIR changes with every feature and flag, so share one directory beside `build/` where there is one.
    let beside = out.ancestors().find(|directory| directory.ends_with("build")).and_then(Path::parent);
    let root = beside.unwrap_or(out).join("ferroce-library");
    fs::create_dir_all(&root)?;
    write_if_changed(&root.join("Cargo.toml"), &manifest(shim, &patches(shim)?))?;
    write_if_changed(&root.join("lib.rs"), "extern crate ferroce_shim;\n")?;

    let cargo = |subcommand: &str| {
        let mut cargo = Command::new(variable("CARGO"));
        cargo.args([subcommand, "--offline", "--quiet", "--target", &target]);
        cargo.arg("--manifest-path").arg(root.join("Cargo.toml")).env_remove("RUSTC_WORKSPACE_WRAPPER");
        // The outer cargo holds the lock on whatever directories the user has configured.
        cargo.env("CARGO_TARGET_DIR", root.join("target")).env("CARGO_BUILD_BUILD_DIR", root.join("target"));
        cargo
    };

    // `cargo install` without `--locked` may not have downloaded the versions in the lock file.
    let package = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let lock = package.ancestors().map(|directory| directory.join("Cargo.lock")).find(|lock| lock.exists());
    if let Some(lock) = lock {
        fs::write(root.join("Cargo.lock"), read_input(&lock)?)?;
        if !cargo("tree").output()?.status.success() {
            fs::remove_file(root.join("Cargo.lock"))?;
        }
    }
    let mut build = cargo("rustc");
    build.args((profile == "release").then_some("--release"));
    // For packagers whose linker would not choose libgcc_s by itself.
    println!("cargo::rerun-if-env-changed=FERROCE_LIBGCC");
    if let Ok(libgcc) = env::var("FERROCE_LIBGCC") {
        build.args(["--", &format!("-Clink-arg={libgcc}")]);
    }
    if !build.status()?.success() {
        return Err(io::Error::other("ferroce-shim did not build as a shared library; cargo's errors are above"));
    }

    let built = root.join("target").join(target).join(profile);
    let sources = fs::read_to_string(built.join("libferroce_library.d"))?.replace("\\ ", "\0");
    for source in sources.split_whitespace().skip(1).map(|source| PathBuf::from(source.replace('\0', " "))) {
        if !source.starts_with(&root) {
            println!("cargo::rerun-if-changed={}", source.display());
        }
    }
    fs::read(built.join("libferroce_library.so"))
}

/// Packaged crates name each other by version alone. Those unpacked beside the shim are the ones
/// meant, also if the outer cargo has them from a source that only it was told of.
fn patches(shim: &Path) -> io::Result<String> {
    let suffix = format!("-{}", variable("CARGO_PKG_VERSION"));
    let mut patches = String::new();
    for sibling in fs::read_dir(shim.parent().unwrap_or(shim))? {
        let sibling = sibling?;
        let name = sibling.file_name().to_string_lossy().into_owned();
        if let Some(name) = name.strip_suffix(&suffix).filter(|name| name.starts_with("ferroce-")) {
            patches += &format!("{name} = {{ path = {} }}\n", quoted(&sibling.path()));
        }
    }
    Ok(patches)
}

fn quoted(path: &Path) -> String {
    format!("\"{}\"", path.display().to_string().replace('\\', "\\\\").replace('"', "\\\""))
}

fn manifest(shim: &Path, patches: &str) -> String {
    let shim = quoted(shim);
    format!(
        r#"[package]
name = "ferroce-library"
edition = "2024"

[lib]
path = "lib.rs"
crate-type = ["cdylib"]

[dependencies]
ferroce-shim = {{ path = {shim} }}

[patch.crates-io]
{patches}
[workspace]

[profile.dev]
debug = false
strip = "debuginfo"
package.ferroce-dma.opt-level = 2
package.ferroce-wire.opt-level = 2

[profile.release]
lto = "fat"
codegen-units = 1
strip = "debuginfo"
"#
    )
}

/// Keeps the file's time, by which cargo decides what to build again.
fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) { Ok(()) } else { fs::write(path, text) }
}
