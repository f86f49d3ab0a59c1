//! From one file to the trees of its runs: every `[[case]]` at every point of the `[sweep]`.

use super::field::Field;
use super::tree::{FormatError, Node, Result, SETTING, Value};
use crate::error::printable;
use crate::limits;
use crate::spec::Point;

/// One key of the sweep.
struct Axis {
    path: Vec<String>,
    values: Vec<Node>,
}

pub(super) struct Sweep {
    cases: Vec<(Option<String>, Node)>,
    axes: Vec<Axis>,
    line: usize,
}

impl Sweep {
    /// Takes `case` and `sweep` out of the file's tree. Each setting is one more key of the sweep, or replaces one.
    pub(super) fn take(root: &mut Node, settings: &[String]) -> Result<Self> {
        let mut sweep = Self { cases: Vec::new(), axes: Vec::new(), line: 1 };
        let mut line = 1;
        if let Some(cases) = root.remove("case") {
            line = cases.line;
            match cases.value {
                Value::List(cases) => cases.into_iter().try_for_each(|case| sweep.add_case(case))?,
                _ => sweep.add_case(cases)?,
            }
        }
        if sweep.cases.is_empty() {
            sweep.cases.push((None, Node { line, value: Value::Table(Vec::new()) }));
        }
        if let Some(axes) = root.remove("sweep") {
            line = axes.line;
            if !axes.is_table() {
                return Err(Field::new("sweep", &axes).expected("a table such as { link.loss = [0, \"1%\"] }"));
            }
            sweep.add_axes(Vec::new(), axes)?;
        }
        for setting in settings {
            sweep.add_setting(setting)?;
        }
        let runs = sweep.axes.iter().fold(sweep.cases.len() as f64, |runs, axis| runs * axis.values.len() as f64);
        if runs > limits::RUNS as f64 {
            let message = format!("sweep: the cases and values make {runs} runs; the limit is {}", limits::RUNS);
            return Err(FormatError { line, message });
        }
        Ok(Self { line, ..sweep })
    }

    /// Where the sweep starts, or else the cases.
    pub(super) fn line(&self) -> usize {
        self.line
    }

    fn add_case(&mut self, mut case: Node) -> Result<()> {
        let field = Field::new("case", &case);
        field.only(&[&["name"], &super::RUN_KEYS[..]].concat())?;
        field.ensure(self.cases.len() < limits::RUNS, || format!("the limit is {} runs", limits::RUNS))?;
        let key = field.peek("name");
        let name = Some(key.name()?.required()?);
        key.ensure(self.cases.iter().all(|(other, _)| *other != name), || "an earlier case has this name".into())?;
        case.remove("name");
        self.cases.push((name, case));
        Ok(())
    }

    /// `KEY=VALUE,VALUE,...`
    fn add_setting(&mut self, setting: &str) -> Result<()> {
        let message =
            || format!("\"{}\" is no setting; write KEY=VALUE, or KEY=VALUE,VALUE for a sweep", printable(setting));
        let (key, values) = setting.split_once('=').ok_or_else(|| FormatError { line: SETTING, message: message() })?;
        let path: Vec<_> = key.split('.').map(|part| part.trim().to_owned()).collect();
        let value = |text: &str| {
            let text = text.trim().trim_matches(['"', '\'']);
            Node { line: SETTING, value: text.parse().map_or_else(|_| Value::Text(text.into()), Value::Switch) }
        };
        self.axes.retain(|axis| axis.path != path || axis.values[0].line == SETTING);
        self.add_axes(path, Node { line: SETTING, value: Value::List(values.split(',').map(value).collect()) })
    }

    fn add_axes(&mut self, path: Vec<String>, node: Node) -> Result<()> {
        let name = format!("sweep.{}", printable(&path.join(".")));
        if let Some(first) = path.first() {
            let stand_in = Node { line: node.line, value: Value::Switch(true) }.under(std::slice::from_ref(first));
            Field::new("sweep", &stand_in).only(&super::RUN_KEYS)?;
        }
        let field = Field::new(&name, &node);
        field.ensure(path.len() <= 8, || "no key has that many parts".into())?;
        match &node.value {
            // `"link.rate"` and `link.rate` are two things to TOML, and one to people.
            Value::Table(entries) if path.is_empty() || !entries.is_empty() => {
                entries.iter().try_for_each(|(key, node)| {
                    self.add_axes(path.iter().cloned().chain(key.split('.').map(String::from)).collect(), node.clone())
                })
            }
            Value::List(values) if !values.is_empty() => {
                let overlaps = |axis: &Axis| axis.path.starts_with(&path) || path.starts_with(&axis.path);
                field.ensure(!self.axes.iter().any(overlaps), || "the sweep already sets this key".into())?;
                field.ensure(self.axes.len() < 32, || "the limit is 32 keys".into())?;
                for (case, changes) in &self.cases {
                    let set = path.iter().try_fold(changes, |node, key| node.get(key)).is_some();
                    field.ensure(!set, || format!("the case {:?} sets it too", case.as_deref().unwrap_or_default()))?;
                }
                self.axes.push(Axis { path, values: values.clone() });
                Ok(())
            }
            _ => Err(field.expected("a list of one value or more")),
        }
    }

    /// Where the sweep has this key, if it has.
    pub(super) fn line_of(&self, key: &str) -> Option<usize> {
        self.axes.iter().find(|axis| axis.path == [key]).map(|axis| axis.values[0].line)
    }

    fn points(&self) -> usize {
        self.axes.iter().map(|axis| axis.values.len()).product()
    }

    pub(super) fn runs(&self) -> usize {
        self.cases.len() * self.points()
    }

    /// The case changes slowest from run to run, and the sweep's last key fastest.
    pub(super) fn run(&self, base: &Node, index: usize) -> (Point, Result<Node>) {
        let mut stride = self.points();
        let (case, changes) = &self.cases[index / stride];
        let (mut point, mut tree) = (Point { case: case.clone(), values: Vec::new() }, base.clone());
        let mut laid = tree.overlay(changes, "");
        for axis in &self.axes {
            stride /= axis.values.len();
            let position = index / stride % axis.values.len();
            let value = &axis.values[position];
            point.values.push((printable(&axis.path.join(".")), label(value, position)));
            laid = laid.and_then(|()| tree.overlay(&value.clone().under(&axis.path), ""));
        }
        (point, laid.map(|()| tree))
    }
}

fn label(value: &Node, position: usize) -> String {
    match &value.value {
        Value::Text(text) | Value::Number(text) => printable(text.trim()),
        Value::Switch(on) => on.to_string(),
        _ => format!("#{}", position + 1),
    }
}
