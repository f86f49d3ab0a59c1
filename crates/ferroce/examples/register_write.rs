//! One process exposes a memory-mapped file as a bank of registers, and another sets one by RDMA WRITE.
//!
//! ```text
//! cargo run --example register_write [FILE [OFFSET]]
//! ```
//!
//! Without a file it makes a bank of its own. `FERROCE_DEVICE` chooses the device.
//!
//! The target runs no code for the write: it is asleep while its device does the work. It connects before it sends its
//! key, so the WRITE cannot arrive early. RDMA swaps no bytes, so the writer chooses the register's byte order. Whoever
//! has the key and the connection can write the whole region, so expose only the registers that the peer needs.
//!
//! Do not give it a PCI BAR: it reads the whole file to check it, and reading registers can have effects.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use ferroce::{Access, Device, Endpoint, QpOptions, RemoteRegion};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const VALUE: u32 = 0x1234_5678;
const DEFAULT_OFFSET: usize = 0x40;
const USAGE: &str = "usage: register_write [FILE [OFFSET]]";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--writer", offset] => parse_offset(offset).and_then(writer),
        [] => scratch_bank().and_then(|bank| target(&bank, DEFAULT_OFFSET)),
        [flag, ..] if flag.starts_with('-') => Err(USAGE.into()),
        [path] => open_bank(path).and_then(|bank| target(&bank, DEFAULT_OFFSET)),
        [path, offset] => open_bank(path).and_then(|bank| target(&bank, parse_offset(offset)?)),
        _ => Err(USAGE.into()),
    };
    result.inspect_err(|error| eprintln!("register_write: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// The process that owns the registers. It sets up, and then runs no code for the write.
fn target(bank: &File, offset: usize) -> Result {
    let before = contents(bank)?;
    if offset.saturating_add(4) > before.len() {
        return Err(format!("the file has {} bytes, so there is no register at {offset:#x}", before.len()).into());
    }

    // 1. Open a device, and make a queue pair that serves WRITEs and nothing else.
    let device = Device::open_default()?;
    println!("target: using {}, because {}", device.name(), device.reason());
    let pd = device.alloc_pd()?;
    let cq = device.create_cq(1)?;
    let mut qp = pd.rc_qp(&cq, &QpOptions::new().allow(Access::REMOTE_WRITE))?;

    // 2. Map the file and register the mapping, which gives it a remote key.
    let registers = pd.memory().expose_file(bank, 0, before.len(), Access::REMOTE_WRITE)?;

    // 3. Exchange endpoints by any means; here, pipes. The address and key go last, and so also say "ready".
    let mut writer = Command::new(std::env::current_exe()?)
        .args(["--writer", &offset.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut to_writer, mut from_writer) = writer.stdin.take().zip(writer.stdout.take()).expect("both are piped");
    qp.connect(&Endpoint::from_bytes(&receive::<{ Endpoint::LEN }>(&mut from_writer)?)?)?;
    to_writer.write_all(&qp.endpoint().to_bytes())?;
    to_writer.write_all(&registers.remote().to_bytes())?;

    // 4. Sleep in the kernel while the device does the work.
    if !writer.wait()?.success() {
        return Err("the writer failed".into());
    }

    let mut expected = before;
    expected[offset..offset + 4].copy_from_slice(&VALUE.to_le_bytes());
    println!("target: the register at {offset:#x} holds {:#010x}", registers.load_u32_le(offset)?);
    if contents(bank)? != expected {
        return Err("the file is not as expected".into());
    }
    println!("target: the other {} bytes of the file are untouched", expected.len() - 4);
    Ok(())
}

/// The process that sets the register.
fn writer(offset: usize) -> Result {
    let device = Device::open_default()?;
    let pd = device.alloc_pd()?;
    let mut cq = device.create_cq(1)?;
    let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;

    io::stdout().write_all(&qp.endpoint().to_bytes())?;
    io::stdout().flush()?;
    qp.connect(&Endpoint::from_bytes(&receive::<{ Endpoint::LEN }>(&mut io::stdin())?)?)?;
    let registers = RemoteRegion::from_bytes(&receive::<{ RemoteRegion::LEN }>(&mut io::stdin())?)?;

    // RDMA moves bytes, so the byte order is ours to choose. Four aligned bytes arrive as one store.
    let value = pd.alloc_from(&VALUE.to_le_bytes())?;
    qp.write(value, registers.slice(offset..offset + 4)?, 1)?;

    // Posting only queues the request. Its completion says whether the target's device took it.
    let completion = cq.wait(Duration::from_secs(10))?;
    completion.result()?;
    eprintln!("writer: wrote {VALUE:#010x} at {offset:#x}: {}", completion.status());
    Ok(())
}

fn receive<const N: usize>(peer: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    peer.read_exact(&mut bytes).map_err(|_| "the other process ended early")?;
    Ok(bytes)
}

fn parse_offset(text: &str) -> Result<usize> {
    let offset = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| usize::from_str_radix(digits, 16));
    let offset = offset.ok().filter(|offset| offset % 4 == 0);
    Ok(offset.ok_or_else(|| format!("{text:?} is not a register's offset; use a multiple of 4, such as 0x40"))?)
}

fn open_bank(path: &str) -> Result<File> {
    Ok(File::options().read(true).write(true).open(path).map_err(|error| format!("cannot open {path}: {error}"))?)
}

/// A nameless file of 1024 registers, each with a value of its own. It is on tmpfs, whose pages a NIC may pin.
fn scratch_bank() -> Result<File> {
    let directory = if Path::new("/dev/shm").is_dir() { "/dev/shm".into() } else { std::env::temp_dir() };
    let path = directory.join(format!("ferroce-registers-{}", std::process::id()));
    let mut bank = File::create_new(&path).map_err(|error| format!("cannot create {}: {error}", path.display()))?;
    fs::remove_file(&path)?;
    bank.write_all(&(0xa5a5_0000_u32..).take(1024).flat_map(u32::to_le_bytes).collect::<Vec<_>>())?;
    Ok(bank)
}

/// Reads through the file, not the mapping, to show that the write reached it.
fn contents(bank: &File) -> Result<Vec<u8>> {
    let mut bytes = vec![0; bank.metadata()?.len().try_into()?];
    std::os::unix::fs::FileExt::read_exact_at(bank, &mut bytes, 0)?;
    Ok(bytes)
}
