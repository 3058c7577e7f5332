//! For each public item, one line of Rust that compiles only while the item can be used as before.

use serde_json::Value;

use super::items::Libraries;
use super::syntax::{Generics, Syntax, commas, tagged};
use crate::json::{items, text};

/// Traits that cannot be named on stable Rust, or that are no promise to users.
const UNCHECKED_TRAITS: [&str; 7] =
    ["Drop", "Freeze", "RefUnwindSafe", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin", "UnwindSafe"];

pub fn uses(libraries: &Libraries) -> Vec<String> {
    let mut lines = Vec::from_iter(libraries.paths.iter().map(|(path, _)| format!("use {path};")));
    let public_names = &libraries.public_names();
    for (definition, path) in public_names {
        let Some((library, item)) = libraries.find(definition) else { continue };
        let syntax = Syntax { library, public_names, this: "", elided: "'_" };
        match tagged(&item["inner"]) {
            ("module", _) => {}
            ("function", it) => lines.push(call(syntax, Generics::default(), path, it)),
            ("constant" | "static", it) => lines.push(value(syntax, path, it)),
            ("type_alias", it) => lines.push(alias(syntax, path, it)),
            ("struct", it) => {
                lines.push(matching(syntax, path, item, &arm(syntax, path, item)));
                lines.extend(impls(syntax, it));
            }
            ("enum", it) => {
                lines.extend(variants(syntax, path, item));
                lines.extend(impls(syntax, it));
            }
            ("trait", it) => lines.extend(trait_uses(syntax, path, it)),
            (kind, _) => panic!("cannot write a use of a {kind} yet: {path}"),
        }
    }
    // A block around each line keeps their names apart.
    lines.iter().map(|line| format!("const _: () = {{ {line} }};")).collect()
}

/// A function with the old signature, which passes its arguments on.
fn call(syntax: Syntax, outer: Generics, path: &str, function: &Value) -> String {
    let own = syntax.generics(&function["generics"]);
    let count = items(&function["sig"]["inputs"]).count();
    let arguments = commas((0..count).map(|index| format!("a{index}")));
    let wait = if function["header"]["is_async"] == true { ".await" } else { "" };
    let constant = if function["header"]["is_const"] == true { "const " } else { "" };
    let body = format!("{path}{}({arguments}){wait}", own.turbofish());
    format!("{constant}{} {{ {body} }}", signature(syntax, outer.and(own), "check", function))
}

/// A function's head, with `self` as an ordinary argument.
fn signature(syntax: Syntax, mut generics: Generics, name: &str, function: &Value) -> String {
    let inputs = &function["sig"]["inputs"];
    // What a method returns borrows from `&self`. A free function must say so.
    let mut borrowing = syntax;
    if inputs[0][0] == "self" && inputs[0][1].get("borrowed_ref").is_some() {
        generics.lifetimes.push("'this".into());
        borrowing.elided = "'this";
    }
    let input = |(index, input): (usize, &Value)| {
        format!("a{index}: {}", if index == 0 { borrowing } else { syntax }.ty(&input[1]))
    };
    format!(
        "{}fn {name}{}({}) {} {}",
        if function["header"]["is_async"] == true { "async " } else { "" },
        generics.parameters(),
        commas(items(inputs).enumerate().map(input)),
        borrowing.output(&function["sig"]["output"]),
        generics.where_clause(),
    )
}

fn value(syntax: Syntax, path: &str, constant: &Value) -> String {
    format!("fn check() {{ let _: &({}) = &{path}; }}", syntax.ty(&constant["type"]))
}

fn alias(syntax: Syntax, path: &str, alias: &Value) -> String {
    let parameters = syntax.generics(&alias["generics"]).parameters();
    format!("fn check{parameters}(it: {path}{parameters}) -> {} {{ it }}", syntax.ty(&alias["type"]))
}

/// Matches a value of a struct or an enum against `arms`.
fn matching(syntax: Syntax, path: &str, item: &Value, arms: &str) -> String {
    let generics = syntax.generics(&tagged(&item["inner"]).1["generics"]);
    let parameters = generics.parameters();
    format!(
        "fn check{parameters}(it: &{path}{parameters}) {} {{ match it {{ {arms} }} }}",
        generics.where_clause()
    )
}

/// The public fields of a struct or a variant, and whether those are all that it can have.
fn public_fields<'a>(syntax: Syntax<'a>, item: &Value) -> (Vec<&'a Value>, bool) {
    let (shape, it) = tagged(&tagged(&item["inner"]).1["kind"]);
    let ids = if shape == "tuple" { it } else { &it["fields"] };
    let has_private = it["has_stripped_fields"] == true || items(ids).any(Value::is_null);
    let fields = items(ids).filter(|id| !id.is_null()).map(|id| syntax.library.item(id));
    (fields.collect(), !has_private && is_exhaustive(item))
}

fn is_exhaustive(item: &Value) -> bool {
    !items(&item["attrs"]).any(|attribute| attribute == "non_exhaustive")
}

/// An arm that reads each public field at its type. Where users could list every field, so does the arm.
fn arm(syntax: Syntax, path: &str, item: &Value) -> String {
    let (fields, complete) = public_fields(syntax, item);
    let mut pattern = String::new();
    let mut reads = String::new();
    for field in fields {
        let name = text(&field["name"]);
        pattern += &format!("{name}: the_{name}, ");
        // A raw pointer, since a reference would also accept a type that dereferences to this one.
        reads += &format!("let _: *const ({}) = the_{name}; ", syntax.ty(&field["inner"]["struct_field"]));
    }
    format!("{path} {{ {pattern}{} }} => {{ {reads}}}", if complete { "" } else { ".." })
}

fn variants(syntax: Syntax, path: &str, item: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    let mut all = String::new();
    for variant in items(&item["inner"]["enum"]["variants"]).map(|id| syntax.library.item(id)) {
        let name = format!("{path}::{}", text(&variant["name"]));
        lines.push(matching(syntax, path, item, &format!("{} _ => {{}}", arm(syntax, &name, variant))));
        all += &format!("{name} {{ .. }} => {{}} ");
    }
    if is_exhaustive(item) {
        lines.push(matching(syntax, path, item, &all));
    }
    lines
}

/// A type's methods, constants and traits.
fn impls(syntax: Syntax, ty: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for block in items(&ty["impls"]).map(|id| &syntax.library.item(id)["inner"]["impl"]) {
        if !block["blanket_impl"].is_null() || block["is_negative"] == true {
            continue;
        }
        // `impl Type<'_>` has a lifetime that a free function must name.
        let this = &Syntax { elided: "'any", ..syntax }.ty(&block["for"]);
        let syntax = Syntax { this, ..syntax };
        let mut generics = syntax.generics(&block["generics"]);
        generics.lifetimes.push("'any".into());
        if !block["trait"].is_null() {
            lines.extend(implements(Syntax { elided: "'any", ..syntax }, generics, block));
            continue;
        }
        for member in items(&block["items"]).map(|id| syntax.library.item(id)) {
            let path = format!("<{this}>::{}", text(&member["name"]));
            lines.push(match tagged(&member["inner"]) {
                ("function", it) => call(syntax, generics.clone(), &path, it),
                (_, constant) => value(syntax, &path, constant),
            });
        }
    }
    lines
}

/// Calls a function that needs the trait, from one that has only the bounds of the `impl` block.
fn implements(syntax: Syntax, generics: Generics, block: &Value) -> Option<String> {
    let name = syntax.name(&block["trait"]["id"]);
    if UNCHECKED_TRAITS.contains(&name.rsplit("::").next()?) {
        return None;
    }
    let this = syntax.this;
    let bound = syntax.path(&block["trait"]);
    let mut same_types = String::new();
    for member in items(&block["items"]).map(|id| syntax.library.item(id)) {
        if let ("assoc_type", it) = tagged(&member["inner"]) {
            let found = format!("std::marker::PhantomData::<<{this} as {bound}>::{}>", text(&member["name"]));
            same_types += &format!("let _: std::marker::PhantomData<{}> = {found}; ", syntax.ty(&it["type"]));
        }
    }
    let parameters = generics.parameters();
    let needs = Generics { predicates: vec![format!("{this}: {bound}")], ..Generics::default() };
    Some(format!(
        "fn needs{parameters}() {} {{}} fn check{parameters}() {} {{ needs{}(); {same_types}}}",
        generics.clone().and(needs).where_clause(),
        generics.where_clause(),
        generics.turbofish(),
    ))
}

/// Calls each method of a trait, and implements it with only the methods that were required.
fn trait_uses(syntax: Syntax, path: &str, definition: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    let mut required = String::new();
    for member in items(&definition["items"]).map(|id| syntax.library.item(id)) {
        let name = text(&member["name"]);
        let function = match tagged(&member["inner"]) {
            ("function", function) => function,
            ("assoc_type", _) => {
                required += &format!("type {name} = (); ");
                continue;
            }
            (kind, _) => panic!("cannot write a use of a {kind} yet: {path}::{name}"),
        };
        let any = Generics {
            types: vec!["This".into()],
            predicates: vec![format!("This: {path}")],
            lifetimes: vec![],
        };
        lines.push(call(
            Syntax { this: "This", ..syntax },
            any,
            &format!("<This as {path}>::{name}"),
            function,
        ));
        if function["has_body"] == false {
            let syntax = Syntax { this: "Self", ..syntax };
            let mut head = signature(syntax, syntax.generics(&function["generics"]), name, function);
            if function["sig"]["inputs"][0][0] == "self" {
                head = head.replacen("a0:", "self:", 1);
            }
            let gives_future = function["sig"]["output"].get("impl_trait").is_some();
            let body = if gives_future { "std::future::pending()" } else { "loop {}" };
            required += &format!("{head} {{ {body} }} ");
        }
    }
    // A trait with nothing to implement may be implemented for every type already.
    if !required.is_empty() {
        lines.push(format!("struct Outside; impl {path} for Outside {{ {required}}}"));
    }
    lines
}
