//! Turns the types, bounds and generics of rustdoc JSON back into Rust.

use std::collections::BTreeMap;

use serde_json::Value;

use super::items::{Definition, Library};
use crate::json::{entries, items, text};

/// Rustdoc names a third-party item by where it is defined, which is often a private module. The first pair
/// that matches gives the public one. If a new release needs another, the program fails with "private module".
const PUBLIC_MODULES: &[(&str, &str)] = &[
    ("alloc::collections::btree::map::", "std::collections::"),
    ("alloc::collections::btree::set::", "std::collections::"),
    ("alloc::", "std::"),
    ("core::future::future::", "std::future::"),
    ("core::iter::traits::collect::", "std::iter::"),
    ("core::net::socket_addr::", "std::net::"),
    ("core::ops::async_function::", "std::ops::"),
    ("core::ops::deref::", "std::ops::"),
    ("core::ops::function::", "std::ops::"),
    ("core::str::traits::", "std::str::"),
    ("std::io::error::", "std::io::"),
    ("axum::middleware::from_fn::", "axum::middleware::"),
    ("axum_core::", "axum::"),
    ("bytes::bytes::", "bytes::"),
    ("clap_builder::derive::", "clap::"),
    ("http::error::", "http::"),
    ("jiff::timestamp::", "jiff::"),
    ("kube_client::client::body::", "kube::client::"),
    ("opentelemetry::metrics::instruments::counter::", "opentelemetry::metrics::"),
    ("opentelemetry::metrics::instruments::gauge::", "opentelemetry::metrics::"),
    ("opentelemetry::metrics::instruments::histogram::", "opentelemetry::metrics::"),
    ("opentelemetry::metrics::instruments::up_down_counter::", "opentelemetry::metrics::"),
    ("serde_core::", "serde::"),
    ("tokio::time::instant::", "tokio::time::"),
    ("tokio_util::sync::cancellation_token::", "tokio_util::sync::"),
    ("tokio_util::task::abort_on_drop::", "tokio_util::task::"),
    ("tracing_core::", "tracing::"),
];

/// What rustdoc JSON writes for an enum: its variant's name, and that variant's content.
pub fn tagged(value: &Value) -> (&str, &Value) {
    entries(value).next().map_or((text(value), &Value::Null), |(tag, content)| (tag, content))
}

pub fn commas(parts: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(parts).join(", ")
}

#[derive(Clone, Copy)]
pub struct Syntax<'a> {
    pub library: &'a Library,
    pub public_names: &'a BTreeMap<&'a Definition, &'a str>,
    /// What `Self` stands for.
    pub this: &'a str,
    /// What to write for a lifetime that is left out.
    pub elided: &'a str,
}

/// The generics of an item, with those of the block around it.
#[derive(Clone, Default)]
pub struct Generics {
    pub lifetimes: Vec<String>,
    pub types: Vec<String>,
    pub predicates: Vec<String>,
}

impl Generics {
    pub fn parameters(&self) -> String {
        format!("<{}>", commas([self.lifetimes.clone(), self.types.clone()].concat()))
    }

    /// The type arguments for a call. Lifetimes are left to the compiler.
    pub fn turbofish(&self) -> String {
        format!("::<{}>", self.types.join(", "))
    }

    pub fn where_clause(&self) -> String {
        format!("where {}", self.predicates.join(", "))
    }

    pub fn and(mut self, inner: Self) -> Self {
        self.lifetimes.extend(inner.lifetimes);
        self.types.extend(inner.types);
        self.predicates.extend(inner.predicates);
        self
    }
}

impl Syntax<'_> {
    pub fn ty(self, ty: &Value) -> String {
        let (tag, it) = tagged(ty);
        match tag {
            "resolved_path" => self.path(it),
            "generic" if it == "Self" => self.this.into(),
            "generic" | "primitive" => text(it).into(),
            "tuple" => format!("({})", String::from_iter(items(it).map(|ty| self.ty(ty) + ","))),
            "slice" => format!("[{}]", self.ty(it)),
            "array" => format!("[{}; {}]", self.ty(&it["type"]), text(&it["len"])),
            "impl_trait" => format!("impl {}", self.bounds(it)),
            "borrowed_ref" => {
                let mutable = if it["is_mutable"] == true { "mut" } else { "" };
                format!("&{} {mutable} ({})", self.lifetime(&it["lifetime"]), self.ty(&it["type"]))
            }
            "dyn_trait" => {
                let traits = items(&it["traits"]).map(|bound| self.path(&bound["trait"]));
                let lifetime = it["lifetime"].as_str().map(String::from);
                format!("dyn {}", Vec::from_iter(traits.chain(lifetime)).join(" + "))
            }
            "qualified_path" => {
                format!(
                    "<{} as {}>::{}",
                    self.ty(&it["self_type"]),
                    self.path(&it["trait"]),
                    text(&it["name"])
                )
            }
            _ => panic!("cannot write this type yet: {ty}"),
        }
    }

    /// A type or a trait, with its arguments.
    pub fn path(self, path: &Value) -> String {
        self.name(&path["id"]) + &self.arguments(&path["args"])
    }

    pub fn name(self, id: &Value) -> String {
        let definition = self.library.definition(id);
        if let Some(name) = self.public_names.get(&definition) {
            return (*name).into();
        }
        let public = |(private, public): &(&str, &str)| {
            definition.path.strip_prefix(private).map(|name| format!("{public}{name}"))
        };
        PUBLIC_MODULES.iter().find_map(public).unwrap_or(definition.path)
    }

    fn arguments(self, arguments: &Value) -> String {
        match tagged(arguments) {
            ("angle_bracketed", it) => {
                let plain = items(&it["args"]).map(|argument| match tagged(argument) {
                    ("lifetime", name) => self.lifetime(name),
                    (_, ty) => self.ty(ty),
                });
                let named = items(&it["constraints"]).map(|it| match tagged(&it["binding"]) {
                    ("equality", term) => format!("{} = {}", text(&it["name"]), self.ty(&term["type"])),
                    (_, bounds) => format!("{}: {}", text(&it["name"]), self.bounds(bounds)),
                });
                format!("<{}>", commas(plain.chain(named)))
            }
            ("parenthesized", it) => {
                // `Fn(&T) -> &U` has lifetimes of its own.
                let inner = Self { elided: "'_", ..self };
                format!(
                    "({}) {}",
                    commas(items(&it["inputs"]).map(|ty| inner.ty(ty))),
                    inner.output(&it["output"])
                )
            }
            _ => String::new(),
        }
    }

    pub fn output(self, ty: &Value) -> String {
        if ty.is_null() { String::new() } else { format!("-> {}", self.ty(ty)) }
    }

    fn lifetime(self, name: &Value) -> String {
        name.as_str().filter(|name| *name != "'_").unwrap_or(self.elided).into()
    }

    pub fn bounds(self, bounds: &Value) -> String {
        let bound = |bound| match tagged(bound) {
            ("trait_bound", it) => {
                let maybe = if it["modifier"] == "maybe" { "?" } else { "" };
                format!("{}{maybe}{}", binder(&it["generic_params"]), self.path(&it["trait"]))
            }
            ("outlives", name) => self.lifetime(name),
            ("use", captured) => {
                format!("use<{}>", commas(items(captured).map(|it| text(tagged(it).1).into())))
            }
            _ => panic!("cannot write this bound yet: {bound}"),
        };
        Vec::from_iter(items(bounds).map(bound)).join(" + ")
    }

    pub fn generics(self, generics: &Value) -> Generics {
        let mut found = Generics::default();
        for parameter in items(&generics["params"]) {
            let name = text(&parameter["name"]);
            match tagged(&parameter["kind"]) {
                ("lifetime", _) => found.lifetimes.push(name.into()),
                // It stands for an `impl Trait` among the arguments.
                ("type", it) if it["is_synthetic"] == true => {}
                ("type", it) => {
                    found.types.push(name.into());
                    found.predicates.push(format!("{name}: {}", self.bounds(&it["bounds"])));
                }
                _ => panic!("cannot write this parameter yet: {parameter}"),
            }
        }
        for predicate in items(&generics["where_predicates"]) {
            let ("bound_predicate", it) = tagged(predicate) else {
                panic!("cannot write this predicate yet: {predicate}");
            };
            let bounded = binder(&it["generic_params"]) + &self.ty(&it["type"]);
            found.predicates.push(format!("{bounded}: {}", self.bounds(&it["bounds"])));
        }
        found
    }
}

fn binder(lifetimes: &Value) -> String {
    let names = commas(items(lifetimes).map(|lifetime| text(&lifetime["name"]).into()));
    if names.is_empty() { names } else { format!("for<{names}> ") }
}
