//! The files of other simulators: topologies, traffic and size distributions, of htsim and of HPCC's simulator.

mod hpcc;
mod lines;
mod matrix;
mod sizes;
mod tiers;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use ferroce_sim::{LinkSpec, Node};

use self::lines::{Line, Problem};
use crate::error::printable;
use crate::limits;
use crate::workload::{FlowList, Sizes};

/// A host, if it has one, is the first end.
pub(crate) type Link = (Node, Node, LinkSpec);

pub(crate) struct TopologyFile {
    pub(crate) links: Vec<Link>,
    /// HPCC's simulator counts hosts and switches together. This is the node of each of its numbers.
    pub(crate) nodes: Vec<Node>,
}

pub(crate) struct TrafficFile {
    pub(crate) list: FlowList,
    /// Whether its flows name nodes as HPCC's simulator does, and not hosts.
    pub(crate) names_nodes: bool,
}

type Cache<T> = Mutex<HashMap<PathBuf, Arc<T>>>;

/// Each file is read once, so that all runs see what was checked. An error has the file's name and line.
#[derive(Default)]
pub(crate) struct Files {
    topologies: Cache<TopologyFile>,
    traffic: Cache<TrafficFile>,
    sizes: Cache<Sizes>,
}

impl Files {
    pub(crate) fn topology(&self, path: &Path) -> Result<Arc<TopologyFile>, String> {
        cached(&self.topologies, path, |lines| if is_hpcc(lines) { hpcc::topology(lines) } else { tiers::read(lines) })
    }

    pub(crate) fn traffic(&self, path: &Path) -> Result<Arc<TrafficFile>, String> {
        cached(&self.traffic, path, |lines| {
            let names_nodes = is_hpcc(lines);
            Ok(TrafficFile { list: if names_nodes { hpcc::flows(lines) } else { matrix::read(lines) }?, names_nodes })
        })
    }

    pub(crate) fn sizes(&self, path: &Path) -> Result<Arc<Sizes>, String> {
        cached(&self.sizes, path, sizes::read)
    }
}

/// Its files start with a count, and htsim's with a word.
fn is_hpcc(lines: &[Line]) -> bool {
    lines[0].text.starts_with(|c: char| c.is_ascii_digit()) && !lines[0].text.contains("->")
}

/// `parse` gets one line or more.
fn cached<T>(cache: &Cache<T>, path: &Path, parse: fn(&[Line]) -> Result<T, Problem>) -> Result<Arc<T>, String> {
    let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = cache.get(path) {
        return Ok(Arc::clone(known));
    }
    let name = printable(&path.to_string_lossy());
    let text = ferroce_text::decode(&read(path).map_err(|cause| format!("cannot read {name}: {cause}"))?);
    let lines = lines::split(&text);
    if lines.is_empty() {
        return Err(format!("{name} is empty"));
    }
    let parsed = Arc::new(parse(&lines).map_err(|Problem { line, cause }| format!("{name}:{line}: {cause}"))?);
    cache.insert(path.to_owned(), Arc::clone(&parsed));
    Ok(parsed)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe or a terminal would wait for good.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    if metadata.len() > limits::IMPORT_BYTES {
        return Err(io::Error::other(format!("the limit is {} MiB", limits::IMPORT_BYTES >> 20)));
    }
    File::open(path)?.take(limits::IMPORT_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
