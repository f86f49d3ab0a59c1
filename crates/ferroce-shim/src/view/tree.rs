//! The files that the kernel would show for our devices.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use ferroce_abi::{ibv_port_attr, read_c_string};
use ferroce_provider::{GidEntry, GidType};
use ferroce_soft::Description;

use super::counters;
use crate::verbs::{DEFAULT_PKEY, port_rate};

/// The kernel's numbers for `/dev/infiniband/uverbs0`.
const UVERBS_DEVICE: (usize, usize) = (231, 192);

/// Of our own, so that our paths hide none of the host's.
pub(super) const PCI_DOMAIN: &str = "fe0c";

#[derive(Hash)]
enum Node {
    /// A file of one line.
    Line(String),
    Link(String),
}

/// Files by their path from the root; directories are implied.
#[derive(Default, Hash)]
pub(super) struct Tree(BTreeMap<String, Node>);

impl Tree {
    /// `counters_name` names the counts that it will show, so that those who share a tree also share these.
    pub(super) fn of(devices: &[Description], counters_name: String) -> Self {
        let mut tree = Self::default();
        tree.0.insert("counters-name".into(), Node::Line(counters_name));
        tree.lines("sys/class", [("infiniband_verbs/abi_version", "6"), ("infiniband_mad/abi_version", "5")]);
        // Programs check that these are character devices that they may open.
        tree.link("dev/infiniband/rdma_cm".into(), "/dev/null".into());
        for (index, described) in devices.iter().enumerate() {
            let name = &described.device.name;
            let verbs = format!("sys/class/infiniband_verbs/uverbs{index}");
            let number = format!("{}:{}", UVERBS_DEVICE.0, UVERBS_DEVICE.1 + index);
            tree.lines(&verbs, [("abi_version", "1"), ("ibdev", name), ("dev", &number)]);
            tree.link(format!("{verbs}/device"), format!("../../infiniband/{name}/device"));
            tree.link(format!("dev/infiniband/uverbs{index}"), "/dev/null".into());
            let directory = format!("sys/class/infiniband/{name}");
            let parent = tree.add_parent(&directory, described);
            tree.link_to(format!("{parent}/infiniband/{name}"), &directory);
            tree.link_to(format!("{parent}/infiniband_verbs/uverbs{index}"), &verbs);
            tree.add_device(&directory, described);
            tree.add_port(&format!("{directory}/ports/1"), described);
        }
        tree
    }

    fn add_device(&mut self, directory: &str, Description { device, .. }: &Description) {
        let guid = in_groups(&device.guid.to_be_bytes());
        self.lines(
            directory,
            [
                ("node_type", "1: CA"),
                ("node_guid", &guid),
                ("sys_image_guid", &guid),
                ("node_desc", &device.name),
                ("fw_ver", &device.firmware),
                ("hca_type", "ferroce"),
                ("board_id", "ferroce"),
                ("hw_rev", "0x0"),
            ],
        );
    }

    /// Adds what the `device` in `directory` stands for, which is on a PCI bus or on none, and returns its path.
    fn add_parent(&mut self, directory: &str, Description { device, interface, pci_bus, .. }: &Description) -> String {
        let mut parent = format!("{directory}/device");
        if let Some(bus) = pci_bus {
            let (root, slot) = (format!("{PCI_DOMAIN}:{:02x}", bus - 1), format!("{PCI_DOMAIN}:{bus:02x}:00.0"));
            let link = std::mem::replace(&mut parent, format!("sys/devices/pci{root}/{root}:00.0/{slot}"));
            self.link_to(link, &parent);
            let (vendor, part) =
                (format!("{:#06x}", device.vendor_id as u16), format!("{:#06x}", device.vendor_part_id));
            let uevent = format!("PCI_SLOT_NAME={slot}");
            self.lines(&parent, [("vendor", &*vendor), ("device", &part), ("class", "0x020700"), ("uevent", &uevent)]);
            for which in ["current", "max"] {
                self.lines(
                    &parent,
                    [(format!("{which}_link_speed"), "16.0 GT/s PCIe"), (format!("{which}_link_width"), "16")],
                );
            }
        }
        self.lines(&parent, [("numa_node", device.numa_node.map_or(-1, i64::from).to_string())]);
        if let Some(node) = device.numa_node {
            for (name, file) in [("local_cpus", "cpumap"), ("local_cpulist", "cpulist")] {
                self.link(format!("{parent}/{name}"), format!("/sys/devices/system/node/node{node}/{file}"));
            }
        }
        self.link(format!("{parent}/net/{interface}"), format!("/sys/class/net/{interface}"));
        parent
    }

    fn add_port(&mut self, directory: &str, Description { port, gids, .. }: &Description) {
        let (lanes, speed, rate) = port_rate(port);
        let physical = match port.phys_state {
            2 => "Polling",
            5 => "LinkUp",
            _ => "Disabled",
        };
        self.lines(
            directory,
            [
                ("state", format!("{}: {}", port.state as u32, port.state)),
                ("phys_state", format!("{}: {physical}", port.phys_state)),
                ("link_layer", port.link_layer.to_string()),
                ("rate", format!("{} Gb/sec ({lanes}X {speed})", rate as f64 / 10.0)),
                ("cap_mask", format!("{:#010x}", ibv_port_attr::from(port).port_cap_flags)),
                ("lid", format!("{:#x}", port.lid)),
                ("sm_lid", format!("{:#x}", port.sm_lid)),
                ("sm_sl", "0".into()),
                ("lid_mask_count", "0".into()),
                ("pkeys/0", format!("{DEFAULT_PKEY:#06x}")),
            ],
        );
        self.lines(directory, counters::zeros());
        for index in 0..port.gid_table_len {
            let entry = gids.iter().find(|entry| entry.index == index);
            self.lines(directory, [(format!("gids/{index}"), in_groups(&entry.map_or([0; 16], |entry| entry.gid.0)))]);
            // The kernel has these files for a hole too, but fails to read them.
            self.lines(
                directory,
                entry.map(|entry| {
                    (
                        format!("gid_attrs/types/{index}"),
                        if entry.gid_type == GidType::RoceV2 { "RoCE v2" } else { "IB/RoCE v1" },
                    )
                }),
            );
            self.lines(
                directory,
                entry.and_then(interface_name).map(|name| (format!("gid_attrs/ndevs/{index}"), name)),
            );
        }
    }

    fn lines(&mut self, directory: &str, files: impl IntoIterator<Item = (impl AsRef<str>, impl Into<String>)>) {
        let files = files.into_iter();
        self.0.extend(files.map(|(name, line)| (format!("{directory}/{}", name.as_ref()), Node::Line(line.into()))));
    }

    fn link(&mut self, path: String, target: String) {
        self.0.insert(path, Node::Link(target));
    }

    /// A link to another of the tree's paths.
    fn link_to(&mut self, path: String, target: &str) {
        let up = "../".repeat(path.matches('/').count());
        self.link(path, up + target);
    }

    /// Returns a directory within `parent` that holds this tree, and writes it first if no process has.
    pub(super) fn write_in(&self, parent: &Path) -> io::Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        let root = parent.join(format!("view-{:016x}", hasher.finish()));
        if root.exists() {
            return Ok(root);
        }
        // It appears whole or not at all, and the loser of a race finds the winner's.
        let temporary = temporary_beside(&root);
        let written = self.write(&temporary).and_then(|()| fs::rename(&temporary, &root));
        let _ = fs::remove_dir_all(&temporary);
        if root.exists() { Ok(root) } else { written.map(|()| root) }
    }

    fn write(&self, root: &Path) -> io::Result<()> {
        for (path, node) in &self.0 {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap_or(root))?;
            match node {
                Node::Line(line) => write_line(&path, line)?,
                Node::Link(target) => symlink(target, path)?,
            }
        }
        Ok(())
    }
}

/// A name beside `path` that nobody else will choose.
pub(super) fn temporary_beside(path: &Path) -> PathBuf {
    let unique = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
    path.with_extension(format!("{unique:x}"))
}

pub(super) fn write_line(path: &Path, line: &str) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o444).open(path)?;
    ferroce_soft::file_limit::without_signal(|| file.write_all(format!("{line}\n").as_bytes()))
}

/// Bytes as sysfs shows GUIDs and GIDs: groups of four hexadecimal digits.
fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn interface_name(entry: &GidEntry) -> Option<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the function requires.
    let found = unsafe { !libc::if_indextoname(entry.ifindex, name.as_mut_ptr()).is_null() };
    found.then(|| read_c_string(&name))
}
