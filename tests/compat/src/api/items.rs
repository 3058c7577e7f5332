//! Finds every public path in the rustdoc JSON of a release's libraries.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::json::{entries, items, text};

/// One library's rustdoc JSON. The ids in it mean nothing in another's.
pub struct Library(Value);

impl Library {
    pub fn item(&self, id: &Value) -> &Value {
        &self.0["index"][id.to_string()]
    }

    /// Where an item of any crate is defined. That may be in a private module.
    pub fn definition(&self, id: &Value) -> Definition {
        Definition::of(&self.0["paths"][id.to_string()])
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Definition {
    pub path: String,
    /// A module and a function may have the same path.
    kind: String,
}

impl Definition {
    fn of(summary: &Value) -> Self {
        let path = Vec::from_iter(items(&summary["path"]).map(text)).join("::");
        Self { path, kind: text(&summary["kind"]).into() }
    }
}

pub struct Libraries {
    all: Vec<Library>,
    /// Each public path, with what it names.
    pub paths: Vec<(String, Definition)>,
}

impl Libraries {
    pub fn read(dir: &Path) -> Self {
        let files = fs::read_dir(dir).expect("list the rustdoc JSON").map(|file| file.unwrap().path());
        let mut files = Vec::from_iter(files);
        files.sort();
        let parse = |file| Library(serde_json::from_slice(&fs::read(file).unwrap()).expect("rustdoc JSON"));
        let mut libraries = Self { all: files.iter().map(parse).collect(), paths: Vec::new() };

        let mut paths = Vec::new();
        for library in &libraries.all {
            let root = library.item(&library.0["root"]);
            libraries.walk(library, root, text(&root["name"]), &mut paths);
        }
        libraries.paths = paths;
        libraries
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// One public path for each item, preferably in the crate that defines it.
    pub fn public_names(&self) -> BTreeMap<&Definition, &str> {
        let mut names = BTreeMap::new();
        for (path, definition) in &self.paths {
            let same_crate = path.split("::").next() == definition.path.split("::").next();
            if same_crate || !names.contains_key(definition) {
                names.insert(definition, path.as_str());
            }
        }
        names
    }

    /// The item and its library; `None` if it belongs to a third-party crate.
    pub fn find(&self, definition: &Definition) -> Option<(&Library, &Value)> {
        let owner = definition.path.split("::").next()?;
        let library = self.all.iter().find(|library| library.item(&library.0["root"])["name"] == owner)?;
        let found = entries(&library.0["paths"])
            .find(|(_, summary)| summary["crate_id"] == 0 && Definition::of(summary) == *definition);
        let (id, _) = found.unwrap_or_else(|| panic!("{owner} does not describe {definition:?}"));
        Some((library, &library.0["index"][id]))
    }

    /// Adds the paths below a module, and follows re-exports into the release's other libraries.
    fn walk(&self, library: &Library, module: &Value, prefix: &str, paths: &mut Vec<(String, Definition)>) {
        for id in items(&module["inner"]["module"]["items"]) {
            let item = library.item(id);
            let (name, target) = match item["inner"].get("use") {
                Some(reexport) => (&reexport["name"], &reexport["id"]),
                None => (&item["name"], id),
            };
            let definition = library.definition(target);
            let mut path = prefix.to_owned();
            if item["inner"]["use"]["is_glob"] != true {
                path = format!("{prefix}::{}", text(name));
                paths.push((path.clone(), definition.clone()));
            }
            if let Some((library, child)) = self.find(&definition) {
                self.walk(library, child, &path, paths);
            }
        }
    }
}
