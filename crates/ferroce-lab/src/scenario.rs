//! A scenario that has been read and checked, and the running of it on all cores.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{fmt, thread};

use ferroce_transport::catalog::Named;
use ferroce_transport::{CongestionControl, LoadBalancing};

use crate::error::printable;
use crate::format::{self, File};
use crate::source::Source;
use crate::spec::{ROLES, Supplied};
use crate::{Error, Report, Run, builtin, limits, run};

/// A fabric, its traffic, and the variations to run. Every one of them is known to be valid.
///
/// Reading a scenario loads the plug-ins that it names, and so runs their code: read only what you would run.
///
/// ```
/// use ferroce_lab::Scenario;
///
/// let text = r#"
///     version = 1
///     description = "Two hosts send to a third."
///     duration = "50us"
///     topology = { kind = "star", hosts = 3 }
///     workload = { kind = "incast" }
///     sweep.transport.cc = ["dcqcn", "hpcc"]
/// "#;
/// let scenario = Scenario::parse(text)?;
/// assert_eq!((scenario.description(), scenario.source()), ("Two hosts send to a third.", text));
/// assert!(scenario.run()?.runs.iter().map(|run| &run.controller).eq(["dcqcn", "hpcc"]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Scenario {
    file: Arc<File>,
    source: Source,
    seed: Option<u64>,
    controllers: Vec<Arc<Named<dyn CongestionControl>>>,
    balancers: Vec<Arc<Named<dyn LoadBalancing>>>,
    capture: bool,
    link: Option<String>,
}

impl Scenario {
    /// Reads a scenario from the text of a file. Paths in it start in the working directory.
    ///
    /// ```
    /// use ferroce_lab::Scenario;
    ///
    /// let original = Scenario::builtin("incast")?;
    /// assert_eq!(Scenario::parse(original.source())?.description(), original.description());
    /// assert!(Scenario::parse("version = 1").is_err()); // it needs a topology and a workload
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::new(Source::text(text))
    }

    /// Reads a scenario file, in UTF-8 or, with a byte-order mark, UTF-16.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(Source::load(path.as_ref())?)
    }

    /// The built-in scenario of this name.
    ///
    /// ```
    /// use ferroce_lab::{Error, Scenario};
    ///
    /// assert!(Scenario::builtin("deadlock")?.source().contains("ring"));
    /// assert!(matches!(Scenario::builtin("livelock"), Err(Error::UnknownName(_))));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn builtin(name: &str) -> Result<Self, Error> {
        Self::new(Source::builtin(name)?)
    }

    /// The built-in scenario of this name, or else the file at this path, as `ferroce sim` takes them.
    ///
    /// ```
    /// use ferroce_lab::{Error, Scenario};
    ///
    /// assert!(Scenario::open("incast").is_ok());
    /// assert!(matches!(Scenario::open("missing.toml"), Err(Error::File { .. })));
    /// ```
    pub fn open(name_or_path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(Source::open(name_or_path.as_ref())?)
    }

    /// The same with changes, as `ferroce sim --set` takes them. Each is `KEY=VALUE`, or `KEY=VALUE,VALUE` for a sweep,
    /// and replaces what the file sets or sweeps under that key.
    ///
    /// ```
    /// use ferroce_lab::Scenario;
    ///
    /// let settings = ["duration=20us", "warmup=0us", "transport.cc=dcqcn,hpcc", "workload.senders=2"];
    /// assert_eq!(Scenario::open_with("incast", &settings)?.run()?.runs.len(), 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open_with(name_or_path: impl AsRef<Path>, settings: &[impl AsRef<str>]) -> Result<Self, Error> {
        let mut source = Source::open(name_or_path.as_ref())?;
        source.settings = settings.iter().map(|setting| setting.as_ref().to_owned()).collect();
        Self::new(source)
    }

    /// The names that [`builtin`](Self::builtin) knows.
    ///
    /// ```
    /// use ferroce_lab::Scenario;
    ///
    /// assert!(Scenario::builtin_names().any(|name| name == "incast"));
    /// ```
    pub fn builtin_names() -> impl Iterator<Item = &'static str> {
        builtin::ALL.iter().map(|(name, _)| *name)
    }

    fn new(source: Source) -> Result<Self, Error> {
        let file = Arc::new(source.read(false)?);
        Ok(Self {
            file,
            source,
            seed: None,
            controllers: Vec::new(),
            balancers: Vec::new(),
            capture: false,
            link: None,
        })
    }

    fn name(&self) -> &str {
        self.file.name.as_deref().unwrap_or(&self.source.name)
    }

    /// What it says of itself.
    pub fn description(&self) -> &str {
        &self.file.description
    }

    /// The text of its file.
    pub fn source(&self) -> &str {
        &self.source.text
    }

    /// Gives every run this seed. That is an error if the file sweeps the seed.
    pub fn with_seed(self, seed: u64) -> Result<Self, Error> {
        self.file.check_seed_is_free().map_err(|fault| self.source.locate(fault))?;
        Ok(Self { seed: Some(seed), ..self })
    }

    /// Gives this congestion control to the runs whose `transport.cc` is `"custom"`, or else to all in place of the
    /// file's. Reports call it `name`. A file that compares controllers, none of them `"custom"`, then fails to run.
    ///
    /// Each further call adds a controller, and those runs are made once with each.
    ///
    /// ```
    /// let scenario = ferroce_lab::Scenario::parse(
    ///     "version = 1\nduration = '50us'\ntopology = { kind = 'star', hosts = 3 }\nworkload = { kind = 'incast' }",
    /// )?;
    ///
    /// let mut gentle = ferroce_transport::Timely::default();
    /// gentle.start_rate = Some(1e9);
    /// let report = scenario.with_controller("gentle", gentle).run()?;
    /// assert_eq!(report.runs[0].controller, "gentle");
    /// assert!(report.runs[0].link_bps < 5e9);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_controller(mut self, name: &str, algorithm: impl CongestionControl) -> Self {
        self.controllers.push(Arc::new(Named { name: name.into(), algorithm: Some(Arc::new(algorithm)) }));
        self
    }

    /// As [`with_controller`](Self::with_controller), for a load balancer and `transport.multipath`.
    ///
    /// ```
    /// let scenario = ferroce_lab::Scenario::parse(
    ///     "version = 1\nduration = '50us'\ntopology = { kind = 'star', hosts = 3 }\nworkload = { kind = 'incast' }",
    /// )?;
    ///
    /// use ferroce_transport::{Oblivious, Reps};
    ///
    /// let report = scenario.with_multipath("blind", Oblivious::default()).with_multipath("wise", Reps::default()).run()?;
    /// assert!(report.runs.iter().map(|run| &run.multipath).eq(["blind", "wise"]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_multipath(mut self, name: &str, algorithm: impl LoadBalancing) -> Self {
        self.balancers.push(Arc::new(Named { name: name.into(), algorithm: Some(Arc::new(algorithm)) }));
        self
    }

    /// Has every run capture a link, for [`Report::write_to`]: one such as `h0-s0`, or else the one that the file
    /// chooses.
    pub fn with_capture(self, link: Option<&str>) -> Result<Self, Error> {
        if let Some(link) = link {
            for index in 0..self.file.runs() {
                let (_, spec) =
                    self.file.run(index, &Supplied::default()).map_err(|fault| self.source.locate(fault))?;
                format::find_link(link, &spec.topology).map_err(Error::UnknownName)?;
            }
        }
        Ok(Self { capture: true, link: link.map(String::from), ..self })
    }

    /// Runs every case at every point of the sweep, on all cores. The results do not depend on their number.
    pub fn run(&self) -> Result<Report, Error> {
        self.run_with_progress(|_| ())
    }

    /// The same, telling `progress` what part of the work is done, from 0 to 1.
    pub fn run_with_progress(&self, progress: impl Fn(f64) + Sync) -> Result<Report, Error> {
        const STEPS: f64 = 1000.0;
        let jobs = self.jobs()?;
        let (count, next, done) = (jobs.len(), AtomicUsize::new(0), AtomicU64::new(0));
        let work = || {
            let indexes = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < count);
            let run = |index| {
                let mut reported = 0;
                let run = self.run_one(&jobs[index], count, &mut |part| {
                    let steps = ((part * STEPS) as u64).saturating_sub(reported);
                    if steps > 0 {
                        reported += steps;
                        progress((done.fetch_add(steps, Relaxed) + steps) as f64 / STEPS / count as f64);
                    }
                });
                (index, run.inspect_err(|_| next.store(count, Relaxed)))
            };
            indexes.map(run).collect::<Vec<_>>()
        };
        let mut runs = thread::scope(|scope| {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            // A thread that cannot be had leaves more work for the others.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let others: Vec<_> = (1..cores.min(count)).filter_map(spawn).collect();
            let mut runs = work();
            for other in others {
                runs.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            runs
        });
        runs.sort_by_key(|(index, _)| *index);
        Ok(Report {
            name: self.name().to_owned(),
            description: self.file.description.clone(),
            runs: runs.into_iter().map(|(_, run)| run).collect::<Result<_, _>>()?,
            source: self
                .source
                .settings
                .iter()
                .fold(self.source.text.clone(), |text, setting| format!("{text}\n# --set {}", printable(setting))),
        })
    }

    /// Each run of the file, once with each algorithm of the program's that it takes.
    fn jobs(&self) -> Result<Vec<(usize, Supplied<'_>)>, Error> {
        let (controllers, balancers) = (self.offers(0, &self.controllers)?, self.offers(1, &self.balancers)?);
        let mut jobs = Vec::new();
        for (index, (controllers, balancers)) in controllers.into_iter().zip(balancers).enumerate() {
            for controller in controllers {
                jobs.extend(balancers.iter().map(|&balancer| (index, Supplied { controller, balancer })));
            }
        }
        if jobs.len() > limits::RUNS {
            return Err(Error::Setting(format!(
                "the algorithms make {} runs; the limit is {}",
                jobs.len(),
                limits::RUNS
            )));
        }
        // The file's own runs were checked when it was read.
        for (index, supplied) in jobs.iter().filter(|(_, own)| own.controller.is_some() || own.balancer.is_some()) {
            self.file.run(*index, supplied).map_err(|fault| self.source.locate(fault))?;
        }
        Ok(jobs)
    }

    /// For each run of the file, the algorithms to make it with. `None` is the file's own.
    fn offers<'a, T: ?Sized>(
        &self,
        role: usize,
        supplied: &'a [Arc<Named<T>>],
    ) -> Result<Vec<Vec<Option<&'a Named<T>>>>, Error> {
        let mut names = BTreeSet::new();
        if let Some(again) = supplied.iter().find(|named| !names.insert(&named.name)) {
            return Err(Error::Setting(format!(
                "two {} are called \"{}\"",
                ROLES[role].plural,
                printable(&again.name)
            )));
        }
        let takers = self.file.takers(role, !supplied.is_empty()).map_err(|fault| self.source.locate(fault))?;
        let offers = |takes| if takes { supplied.iter().map(|named| Some(&**named)).collect() } else { vec![None] };
        Ok(takers.into_iter().map(offers).collect())
    }

    fn run_one(
        &self,
        (index, supplied): &(usize, Supplied),
        runs: usize,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Run, Error> {
        let (mut point, mut spec) = self.file.run(*index, supplied).map_err(|fault| self.source.locate(fault))?;
        spec.seed = self.seed.unwrap_or(spec.seed);
        let counts = [self.controllers.len(), self.balancers.len()];
        for ((role, choice), count) in ROLES.iter().zip(&spec.transport.choices).zip(counts) {
            match point.values.iter_mut().find(|(key, _)| key == role.key) {
                Some((_, label)) if choice.relabel => label.clone_from(&choice.name),
                None if count > 1 => point.values.push((role.key.into(), choice.name.clone())),
                _ => {}
            }
        }
        if let Some(link) = &self.link {
            spec.capture.link = Some(format::find_link(link, &spec.topology).map_err(Error::UnknownName)?);
        }
        let run = run::simulate(point, &spec, self.capture.then(|| limits::CAPTURE_BYTES / runs), progress);
        progress(1.0);
        run.map_err(|error| Error::Simulator(error.to_string()))
    }
}

impl fmt::Debug for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scenario").field("name", &self.name()).field("runs", &self.file.runs()).finish_non_exhaustive()
    }
}
