//! A report as text and as files.

mod axis;
mod compare;
mod csv;
mod html;
mod plot;
mod table;
mod traces;

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::{Error, Report};

const PAGE: &str = "report.html";
const FIGURES: &str = "figures";

impl Report {
    /// Makes `directory`, and checks that [`write_to`](Self::write_to) could use it. That is worth knowing before a
    /// long run.
    pub fn prepare(directory: impl AsRef<Path>) -> Result<(), Error> {
        prepare(directory.as_ref()).map(drop)
    }

    /// Writes `report.html`, its figures, the CSV files and any captures. It replaces an earlier report, and no other file.
    pub fn write_to(&self, directory: impl AsRef<Path>) -> Result<(), Error> {
        write(self, directory.as_ref())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        table::text(self, f)
    }
}

fn capture_name(run: usize) -> String {
    format!("run-{}.pcap", run + 1)
}

fn figure_name(index: usize) -> String {
    format!("{FIGURES}/figure-{}.svg", index + 1)
}

/// Makes the directory, and returns the files of an earlier report in it.
fn prepare(directory: &Path) -> Result<Vec<PathBuf>, Error> {
    fs::create_dir_all(directory).map_err(Error::writing(directory))?;
    let figures = directory.join(FIGURES);
    if figures.symlink_metadata().is_ok() && !figures.is_dir() {
        return Err(Error::writing(figures)(io::ErrorKind::NotADirectory));
    }
    let names = [PAGE].iter().chain(&csv::FILES).map(|name| name.to_string());
    let names = names.chain((0..crate::limits::RUNS).map(capture_name)).chain((0..html::MOST_FIGURES).map(figure_name));
    let found: Vec<_> = names.map(|name| directory.join(name)).filter(|path| path.symlink_metadata().is_ok()).collect();
    let mut head = [0; html::HEAD.len()];
    let page = directory.join(PAGE);
    let ours = page.is_file() && File::open(&page).and_then(|mut page| page.read_exact(&mut head)).is_ok();
    match found.first() {
        Some(path) if !ours || head != html::HEAD.as_bytes() => {
            let cause = "it exists, and is not part of an earlier report; choose another directory";
            Err(Error::writing(path)(io::Error::new(io::ErrorKind::AlreadyExists, cause)))
        }
        Some(_) => Ok(found),
        // Only trying tells whether a directory takes files.
        None => {
            File::create_new(&page).and_then(|_| fs::remove_file(&page)).map(|()| found).map_err(Error::writing(page))
        }
    }
}

fn write(report: &Report, directory: &Path) -> Result<(), Error> {
    let (page, figures) = html::page(report);
    for earlier in prepare(directory)?.into_iter().rev() {
        fs::remove_file(&earlier).map_err(Error::writing(earlier))?;
    }
    // The page goes first, since it marks what follows as ours.
    let save =
        |name: &str, bytes: &[u8]| fs::write(directory.join(name), bytes).map_err(Error::writing(directory.join(name)));
    save(PAGE, page.as_bytes())?;
    csv::write(report, directory)?;
    fs::create_dir_all(directory.join(FIGURES)).map_err(Error::writing(directory.join(FIGURES)))?;
    figures.iter().enumerate().try_for_each(|(index, svg)| save(&figure_name(index), svg.as_bytes()))?;
    for (index, run) in report.runs.iter().enumerate() {
        if let Some(capture) = &run.detail.capture {
            save(&capture_name(index), &capture.pcap)?;
        }
    }
    Ok(())
}
