//! Compares the command lines of two binaries, as their `--help` describes them.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use crate::Verdict;
use crate::release::Release;
use crate::today::Today;

pub fn check(release: &Release, today: &Today) -> Verdict {
    let mut broken = Vec::new();
    let mut commands = 0;
    let mut facts = 0;
    let mut pending = vec![String::new()];
    while let Some(command) = pending.pop() {
        let old = Help::of(&release.kubebus(), &command).expect("a release's own subcommand has help");
        pending.extend(old.subcommands.iter().map(|name| format!("{command} {name}")));
        commands += 1;
        facts += old.facts.len();
        let Some(new) = Help::of(today.kubebus(), &command) else {
            broken.push(format!("kubebus{command} is gone"));
            continue;
        };
        for fact in old.facts.difference(&new.facts) {
            broken.push(format!("kubebus{command}: no longer true: {fact}"));
        }
        for argument in new.required.difference(&old.required) {
            broken.push(format!("kubebus{command}: {argument} is now required"));
        }
    }
    assert!(commands > 1 && facts > commands, "the release's help was not understood");
    if !broken.is_empty() {
        return Err(broken.join("\n"));
    }
    Ok(format!("{commands} commands, and {facts} flags, variables, defaults and choices"))
}

#[derive(Default)]
struct Help {
    subcommands: Vec<String>,
    /// One sentence for each thing that a user may rely on, such as `--log has the default info`.
    facts: BTreeSet<String>,
    required: BTreeSet<String>,
}

impl Help {
    /// `None` if there is no such command.
    fn of(kubebus: &Path, command: &str) -> Option<Self> {
        // Help shows the values of the variables that are set.
        let output =
            Command::new(kubebus).args(command.split_whitespace()).arg("--help").env_clear().output();
        let output = output.expect("run kubebus");
        output.status.success().then(|| Self::parse(&String::from_utf8_lossy(&output.stdout)))
    }

    fn parse(page: &str) -> Self {
        let mut help = Self::default();
        let mut heading = "";
        let mut positionals = 0;
        // The flag or argument that the following lines describe.
        let mut subject = String::new();
        for line in page.lines().filter(|line| !line.trim().is_empty()) {
            let content = line.trim_start();
            let indent = line.len() - content.len();
            // Two spaces part a name from a description on the same line.
            let name = content.split("  ").next().unwrap_or_default();
            match (indent, heading) {
                (0, _) => {
                    heading = line;
                    help.read_usage(line);
                    continue;
                }
                (2, "Commands:") if name != "help" => help.subcommands.push(name.into()),
                (_, "Commands:") => {}
                (2, "Arguments:") => {
                    positionals += 1;
                    subject = format!("argument {positionals}");
                    help.read_argument(&subject, name);
                }
                (..=6, _) if name.starts_with('-') => subject = help.read_flag(name),
                _ => {}
            }
            help.read_notes(&subject, content);
        }
        help
    }

    /// Reads a line such as `Usage: kubebus manifests publish [OPTIONS] --dir <DIR>`.
    fn read_usage(&mut self, line: &str) {
        let words = line.strip_prefix("Usage: ").unwrap_or_default().split_whitespace();
        let flags = words.filter(|word| word.starts_with("--") || word.starts_with("<--"));
        self.required.extend(flags.map(String::from));
    }

    /// Reads `<POOL>` or `[CMD]...`.
    fn read_argument(&mut self, subject: &str, spelling: &str) {
        self.facts.insert(format!("{subject} takes one value"));
        self.facts.extend(spelling.ends_with("...").then(|| format!("{subject} takes several values")));
        if spelling.starts_with('<') {
            self.required.insert(subject.into());
        }
    }

    /// Reads `-o, --output <FORMAT>`, and gives the long name.
    fn read_flag(&mut self, spelling: &str) -> String {
        let words = spelling.split([',', ' ', '[', '=']);
        let names = Vec::from_iter(words.filter(|word| word.starts_with('-')));
        let long = *names.last().expect("a flag has a name");
        let values: &[&str] = match (spelling.contains("[=<"), spelling.contains('<')) {
            // `--flag[=<BOOL>]` works alone too, and never takes the next word.
            (true, _) => &["a value after =", "no value"],
            (_, true) => &["a value"],
            _ => &["no value"],
        };
        self.facts.extend(values.iter().map(|value| format!("{long} takes {value}")));
        self.facts.extend(names.iter().rev().skip(1).map(|short| format!("{short} means {long}")));
        long.into()
    }

    /// Reads the notes in brackets, and a line of a list of choices such as `- json: One JSON object a line`.
    fn read_notes(&mut self, subject: &str, line: &str) {
        let note = |label: &str| Some(line.split_once(&format!("[{label}: "))?.1.split_once(']')?.0);
        if let Some(variable) = note("env") {
            self.facts.insert(format!("{subject} has the variable {}", variable.trim_end_matches('=')));
        }
        if let Some(default) = note("default") {
            self.facts.insert(format!("{subject} has the default {default}"));
        }
        let listed = line.strip_prefix("- ").and_then(|choice| choice.split(':').next());
        for choice in note("possible values").into_iter().flat_map(|all| all.split(", ")).chain(listed) {
            self.facts.insert(format!("{subject} accepts {choice}"));
        }
    }
}
