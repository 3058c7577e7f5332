//! Writes a program that uses every public item of a release, and compiles it against today's crates.
//!
//! The compiler is the judge, so an item that has moved behind a re-export or an alias, hidden or not, counts
//! as present. A comparison of the two documentations would report it as gone.

mod items;
mod program;
mod syntax;

use self::items::Libraries;
use crate::release::Release;
use crate::{Verdict, today};

pub fn check(release: &Release) -> Verdict {
    let libraries = Libraries::read(&release.api());
    let uses = program::uses(&libraries);
    assert!(!libraries.paths.is_empty() && uses.len() > libraries.paths.len(), "found no public items");
    today::compile(&format!("{}\nfn main() {{}}\n", uses.join("\n")))
        .map_err(|_| "a program for this release no longer compiles: each error above is a broken item")?;
    Ok(format!(
        "{} uses of {} public paths in {} crates",
        uses.len(),
        libraries.paths.len(),
        libraries.count()
    ))
}
