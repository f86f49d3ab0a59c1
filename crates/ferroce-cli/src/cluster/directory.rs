//! The cluster's directory, through which every process in it finds the hosts.
//!
//! It is a tmpfs that only the cluster's processes see, so it goes with the last of them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use ferroce_soft::partition::CLUSTER_VARIABLE;
use nix::mount::MsFlags;

use super::host::{Host, Nic};
use super::mounts;

/// Has the number of hosts, and that of the NICs of each.
const SIZE: &str = "size";

#[derive(Clone)]
pub(super) struct Cluster {
    directory: PathBuf,
    size: u8,
    nics: u8,
}

impl Cluster {
    /// Mounts the directory of a new cluster over `directory`.
    pub(super) fn create(directory: PathBuf, size: u8, nics: u8) -> Result<Self> {
        mounts::new("tmpfs", &directory, MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=755"))?;
        let cluster = Self { directory, size, nics };
        cluster.write(SIZE, &format!("{size} {nics}"))?;
        Ok(cluster)
    }

    /// The cluster that this process is in.
    pub(super) fn find() -> Option<Self> {
        let directory = PathBuf::from(env::var_os(CLUSTER_VARIABLE)?);
        let text = fs::read_to_string(directory.join(SIZE)).ok()?;
        let (size, nics) = text.split_once(' ')?;
        let (size, nics) = (size.parse().ok()?, nics.parse().ok()?);
        Some(Self { directory, size, nics })
    }

    /// As [`find`](Self::find), for a command that makes no sense elsewhere.
    pub(super) fn require(command: &str) -> Result<Self> {
        Self::find().with_context(|| {
            format!(
                "`ferroce {command}` works only inside a cluster; \
                 call it from the COMMAND of `ferroce cluster --hosts N -- COMMAND`, with that command's environment"
            )
        })
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = Host> + Clone + use<> {
        (0..self.size).map(Host)
    }

    pub(super) fn nics(&self, host: Host) -> impl Iterator<Item = Nic> + use<> {
        (0..self.nics).map(move |number| Nic(host, number))
    }

    /// The NICs that take a frame for this Ethernet address: the one that has it, or all for a group's.
    pub(super) fn addressed_by(&self, mac: [u8; 6]) -> impl Iterator<Item = Nic> + use<> {
        let (hosts, nics) = match Nic::with_mac(mac) {
            Some(Nic(Host(host), number)) if host < self.size && number < self.nics => {
                (host..host + 1, number..number + 1)
            }
            _ if mac[0] & 1 == 1 => (0..self.size, 0..self.nics),
            _ => (0..0, 0..0),
        };
        hosts.flat_map(move |host| nics.clone().map(move |number| Nic(Host(host), number)))
    }

    /// The host with this name or address.
    pub(super) fn host(&self, name: &str) -> Result<Host> {
        let is_named = |host: &Host| {
            name.eq_ignore_ascii_case(&host.to_string())
                || self.nics(*host).any(|nic| name.parse() == Ok(nic.address()))
        };
        match (self.hosts().find(is_named), Host(self.size - 1)) {
            (Some(host), _) => Ok(host),
            (None, Host(0)) => bail!("there is no host {name:?}; this cluster has only host0"),
            (None, last) => bail!("there is no host {name:?}; this cluster has host0 to {last}"),
        }
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// Writes a file, and the directories above it.
    pub(super) fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
