//! Turns the `rust` blocks of the manual into code. docs/contributing/testing.md says how blocks are marked.

use std::path::Path;
use std::{env, fs, io};

/// The README and the pages for users, as paths from the repository's root.
fn pages() -> io::Result<Vec<String>> {
    println!("cargo::rerun-if-changed=../../docs");
    let mut pages = vec!["README.md".to_owned()];
    for entry in fs::read_dir("../../docs")? {
        pages.push(format!("docs/{}", entry?.file_name().display()));
    }
    pages.retain(|page| page.ends_with(".md"));
    pages.sort();
    Ok(pages)
}

/// A fenced block of Rust, with what the comments above it say.
#[derive(Default)]
struct Block {
    /// The page and line, for a reader of the compiler's errors.
    place: String,
    given: String,
    is_run: bool,
    code: String,
}

fn blocks(page: &str, text: &str) -> Vec<Block> {
    let (mut blocks, mut marks) = (Vec::new(), Vec::new());
    let mut lines = (1..).zip(text.lines().map(str::trim_start));
    while let Some((number, line)) = lines.next() {
        if let Some(mark) = line.strip_prefix("<!-- ").and_then(|line| line.strip_suffix(" -->")) {
            marks.push(mark);
            continue;
        }
        if let Some(language) = line.strip_prefix("```") {
            let code = lines.by_ref().map(|(_, line)| line).take_while(|line| *line != "```");
            let code = code.collect::<Vec<_>>().join("\n");
            if language.starts_with("rust") {
                blocks.push(Block {
                    place: format!("{page}:{number}"),
                    given: marks.iter().filter_map(|mark| mark.strip_prefix("given:")).collect(),
                    is_run: !marks.iter().any(|mark| mark.starts_with("not run: ")),
                    code,
                });
            }
        }
        marks.clear();
    }
    blocks
}

fn main() -> io::Result<()> {
    let (mut modules, mut programs) = (String::new(), String::new());
    for (nth, page) in pages()?.iter().enumerate() {
        let path = Path::new("../..").join(page);
        println!("cargo::rerun-if-changed={}", path.display());
        let (whole, parts): (Vec<_>, Vec<_>) =
            blocks(page, &fs::read_to_string(path)?).into_iter().partition(|block| block.code.contains("fn main("));

        for (index, Block { place, given, is_run, code }) in whole.iter().enumerate() {
            let name = format!("program_{nth}_{index}");
            let run = "pub fn run() -> std::process::ExitCode { std::process::Termination::report(main()) }";
            modules += &format!("// {place}\nmod {name} {{\n{code}\n{given}\n{run}\n}}\n");
            if *is_run {
                programs += &format!("({place:?}, {name}::run),");
            }
        }

        // Each block is nested in the one before it, so that it sees that one's names and may shadow them.
        let nested = parts.iter().rfold(String::new(), |inner, Block { place, given, code, .. }| {
            format!("// {place}\n{{ {given}\n{{\n{code}\n;{inner}}} }}\n")
        });
        modules += &format!("async fn page_{nth}() -> Result<(), Box<dyn std::error::Error>> {{\n{nested}Ok(())\n}}\n");
    }
    let programs = format!("pub const PROGRAMS: &[(&str, fn() -> std::process::ExitCode)] = &[{programs}];\n");
    fs::write(Path::new(&env::var("OUT_DIR").expect("cargo sets it")).join("pages.rs"), modules + &programs)
}
