//! What is done to a whole process tree that shares one configuration.

use ferroce_provider::{Errno, Error, Result};

use crate::{Config, cache, capture, fault, host, net, outage, shared_counters};

impl Config {
    /// Does what is done once for a whole process tree, before its first process gets [`to_env`](Self::to_env).
    ///
    /// It draws the seed, and empties the capture unless that is inherited from a run around this one.
    pub fn begin_run(&mut self) -> Result<()> {
        self.like.name_ignored();
        if let Some(path) = &self.pcap {
            let is_inherited = Self::from_env().is_ok_and(|outer| outer.pcap == self.pcap);
            capture::prepare(path, !is_inherited)?;
        }
        if self.fault.is_random() {
            self.seed.get_or_insert_with(fault::drawn_seed);
        }
        Ok(())
    }

    /// Whether this process belongs to a run.
    pub fn is_in_run(&self) -> bool {
        self.run.is_some()
    }

    /// Takes a device's port down or up for the rest of the run. Returns once its running processes have noticed.
    pub fn set_port_down(&self, name: &str, is_down: bool) -> Result<()> {
        let names = self.names();
        if !names.iter().any(|known| known == name) {
            return Err(
                Errno::ENODEV.because(format!("there is no device {name:?}; the devices are {}", names.join(", ")))
            );
        }
        let config = self.for_device(name)?;
        let is_news = outage::list(&config, net::scan(&config)?.own().primary(), is_down).map_err(|error| {
            Error::os("cannot note the port's state in the cache of the user who started the run", &error)
        })?;
        if let Some(run) = self.run.as_ref().filter(|_| is_news && is_down) {
            shared_counters::count_outage(&run.with_file_name(cache::STATE), &config);
        }
        host::request_rescan(self.port);
        Ok(())
    }
}
