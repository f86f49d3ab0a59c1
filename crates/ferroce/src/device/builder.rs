//! Choosing a device, and configuring the soft one.

#[cfg(feature = "soft")]
mod soft;
#[cfg(feature = "soft")]
pub(crate) mod typed;

use std::sync::Arc;

use ferroce_verbs::VerbsDevice;

use super::choice::{Wish, choose};
use super::info;
use crate::{Device, DeviceInfo, Error, Result, raw};

pub(super) const VARIABLE: &str = "FERROCE_DEVICE";

/// Chooses a device and sets the soft device's options. [`Device::builder`] makes one.
///
/// Each option starts from its `FERROCE_*` variable, which a method overrides. Hardware ignores them all. Bad values
/// are reported by [`open`](Self::open). Most take text, as on the command line, or a value from `ferroce::soft`.
///
/// ```
/// use std::time::Duration;
/// use ferroce::Device;
/// use ferroce::soft::{Fault, Moment};
///
/// let soft = Device::builder().device("soft").free_port().seed(7);
/// let as_text = soft.clone().fault("loss=1%,port-down=200ms@60s").memlock("8MiB").open()?;
/// let outage = Fault::PortDown { at: Moment::After(Duration::from_secs(60)), lasting: Some(Duration::from_millis(200)) };
/// let typed = soft.clone().fault(Fault::Loss(0.01)).fault(outage).memlock(8 << 20).open()?;
/// assert!(soft.line_rate("fast").open().is_err());
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    device: Option<String>,
    #[cfg(feature = "soft")]
    soft: soft::Settings,
}

impl DeviceBuilder {
    /// The device to open, as for [`Device::open`], in place of `FERROCE_DEVICE`.
    pub fn device(mut self, name: &str) -> Self {
        self.device = Some(name.to_owned());
        self
    }

    /// As [`Device::open_default`], with these settings.
    pub fn open(&self) -> Result<Device> {
        #[cfg(feature = "soft")]
        let config = self.soft.config()?;
        #[cfg(feature = "soft")]
        let soft_names = config.names();
        #[cfg(not(feature = "soft"))]
        let soft_names = [];
        let (wish, asked) = match (&self.device, std::env::var(VARIABLE)) {
            (Some(name), _) => (name.clone(), format!("the program asked for {name:?}")),
            (None, Ok(name)) => (name.clone(), format!("{VARIABLE} is {name:?}")),
            (None, Err(std::env::VarError::NotPresent)) => Default::default(),
            (None, Err(error)) => return Err(Error::invalid(format!("invalid {VARIABLE}: {error}"))),
        };
        let parsed = Wish::parse(&wish);
        let blame_variable = self.device.is_none() && !matches!(parsed, Ok(Wish::Auto));
        let choice = parsed.and_then(|wish| choose(wish, &soft_names, info::hardware)).map_err(|error| {
            if blame_variable { Error::new(error.errno(), format!("{asked}, but {}", error.reason())) } else { error }
        })?;
        let provider: Arc<dyn raw::Provider> = match choice.kind {
            #[cfg(feature = "soft")]
            crate::DeviceKind::Soft => Arc::new(ferroce_soft::SoftDevice::open(&config, &choice.name)?),
            _ => Arc::new(VerbsDevice::open(&choice.name).map_err(info::open_error)?),
        };
        Device::new(provider, choice.kind, choice.port, choice.because.unwrap_or(asked).into())
    }

    /// As [`Device::list`], with these settings.
    pub fn list(&self) -> Result<Vec<DeviceInfo>> {
        let devices = match info::hardware() {
            Err(none) if none.host_has_no_device() => Vec::new(),
            found => found.map_err(info::open_error)?,
        };
        #[cfg(feature = "soft")]
        let devices = [devices, self.soft.list()?].concat();
        Ok(devices)
    }
}
