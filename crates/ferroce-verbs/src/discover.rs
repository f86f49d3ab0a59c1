//! Finding devices, and telling a host that has none from one whose devices cannot be used.

use std::ffi::c_int;
use std::slice;

use ferroce_abi::{ibv_device, read_c_string};
use ferroce_provider::{Errno, Error};

use crate::library::{LoadError, Verbs, is_stand_in};
use crate::sysfs;

/// Why no hardware device can be listed or opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The kernel shows no device, and libibverbs is missing too.
    #[error("this host has no RDMA device, and libibverbs cannot be loaded ({reason})")]
    NoLibrary {
        /// What the loader said.
        reason: String,
    },
    /// libibverbs works, but neither it nor the kernel shows a device.
    #[error("this host has no RDMA device")]
    NoDevice,
    /// The process runs under `ferroce run`, which hides the host's devices.
    #[error("libibverbs is the stand-in from `ferroce run`, which has no hardware behind it")]
    StandIn,
    /// The kernel shows devices that libibverbs cannot use.
    #[error("the kernel has {}, but {reason}", devices.join(", "))]
    Unusable {
        /// Their names.
        devices: Vec<String>,
        /// What is in the way.
        reason: String,
    },
    /// There are devices, but none has this name.
    #[error("there is no RDMA device {name:?}; this host has {}", devices.join(", "))]
    UnknownName {
        /// The name asked for.
        name: String,
        /// The names that exist.
        devices: Vec<String>,
    },
    /// A call to the library failed.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl OpenError {
    /// Whether there is no RDMA hardware here at all, so that using software instead hides nothing.
    pub fn host_has_no_device(&self) -> bool {
        matches!(self, Self::NoLibrary { .. } | Self::NoDevice | Self::StandIn)
    }
}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Failed(error) => error,
            OpenError::NoLibrary { .. } => Errno::ENOSYS.because(error.to_string()),
            _ => Errno::ENODEV.because(error.to_string()),
        }
    }
}

/// The names of the host's devices, of which there is at least one: those that libibverbs can use, in its order, and
/// then the kernel's others. Opening one of those tells what is in the way.
pub fn list() -> Result<Vec<String>, OpenError> {
    with_unreached(DeviceList::hardware().map(|list| list.names()), kernel_devices)
}

fn with_unreached(
    reached: Result<Vec<String>, OpenError>,
    kernel: impl FnOnce() -> Vec<String>,
) -> Result<Vec<String>, OpenError> {
    match reached {
        Ok(names) => {
            let others = kernel().into_iter().filter(|name| !names.contains(name));
            Ok(names.iter().cloned().chain(others).collect())
        }
        Err(OpenError::Unusable { devices, .. }) => Ok(devices),
        Err(none) => Err(none),
    }
}

/// libibverbs' devices, which stay valid while this lives. It is never empty.
pub(crate) struct DeviceList {
    pub verbs: &'static Verbs,
    array: *mut *mut ibv_device,
    count: usize,
}

impl DeviceList {
    pub(crate) fn hardware() -> Result<Self, OpenError> {
        // Asked first, since the stand-in also supplies sysfs and starts a device when it is called.
        if Verbs::get().is_ok() && is_stand_in() { Err(OpenError::StandIn) } else { Self::any() }
    }

    pub(crate) fn any() -> Result<Self, OpenError> {
        let verbs = Verbs::get().map_err(|reason| absent(Some(reason), kernel_devices()))?;
        let mut count: c_int = 0;
        // SAFETY: `count` is writable.
        let array = unsafe { (verbs.ibv_get_device_list)(&mut count) };
        // Null means, above all, that the kernel has no RDMA support loaded.
        let list = (!array.is_null()).then(|| Self { verbs, array, count: count.try_into().unwrap_or(0) });
        list.filter(|list| list.count > 0).ok_or_else(|| absent(None, kernel_devices()))
    }

    fn devices(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the array has `count` devices, whose names do not change.
        let devices = unsafe { slice::from_raw_parts(self.array, self.count) };
        // SAFETY: as above.
        devices.iter().map(|&device| (read_c_string(unsafe { &(*device).name }), device))
    }

    fn names(&self) -> Vec<String> {
        self.devices().map(|(name, _)| name).collect()
    }

    pub(crate) fn find(&self, name: &str) -> Result<*mut ibv_device, OpenError> {
        match self.devices().find(|(other, _)| other == name) {
            Some((_, device)) => Ok(device),
            None if kernel_devices().iter().any(|other| other == name) => Err(absent(None, vec![name.into()])),
            None => Err(OpenError::UnknownName { name: name.into(), devices: self.names() }),
        }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the array is ours. Devices that were opened outlive it.
        unsafe { (self.verbs.ibv_free_device_list)(self.array) }
    }
}

fn kernel_devices() -> Vec<String> {
    sysfs::names(&sysfs::class_directory())
}

/// The error for a library that is missing or offers none of the kernel's `devices`.
fn absent(load_error: Option<LoadError>, devices: Vec<String>) -> OpenError {
    let reason = match load_error {
        Some(reason) if devices.is_empty() => return OpenError::NoLibrary { reason },
        None if devices.is_empty() => return OpenError::NoDevice,
        Some(reason) => format!("libibverbs cannot be loaded ({reason}); install rdma-core"),
        None => "libibverbs finds no way to it: its driver (ibverbs-providers) is not installed, ib_uverbs is not \
                 loaded, or this container lacks /dev/infiniband; `ferroce doctor` tells which"
            .into(),
    };
    OpenError::Unusable { devices, reason }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_whose_kernel_shows_nothing_has_no_device() {
        let missing = || Some("libibverbs.so.1: cannot open shared object file".to_owned());
        assert_eq!(absent(None, vec![]), OpenError::NoDevice);
        assert!(matches!(absent(missing(), vec![]), error @ OpenError::NoLibrary { .. } if error.host_has_no_device()));
        for (load_error, cause) in [(missing(), "install rdma-core"), (None, "/dev/infiniband")] {
            let error = absent(load_error, vec!["mlx5_0".into(), "mlx5_1".into()]);
            assert!(!error.host_has_no_device());
            assert!(error.to_string().contains("mlx5_0, mlx5_1") && error.to_string().contains(cause), "{error}");
        }
    }

    #[test]
    fn devices_that_libibverbs_cannot_reach_are_listed_last() {
        let kernel = || vec!["efa0".to_owned(), "mlx5_0".to_owned()];
        assert_eq!(with_unreached(Ok(vec!["mlx5_0".into()]), kernel).unwrap(), ["mlx5_0", "efa0"]);
        assert_eq!(with_unreached(Err(absent(None, kernel())), kernel).unwrap(), ["efa0", "mlx5_0"]);
        assert_eq!(with_unreached(Err(OpenError::StandIn), kernel), Err(OpenError::StandIn));
    }
}
