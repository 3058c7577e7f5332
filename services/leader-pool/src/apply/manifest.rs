//! From a file's bytes to the objects that it asks for.

use encoding_rs::UTF_8;
use kubebus_runtime::{
    Target,
    election::Pool,
    json::{SERVER_METADATA, fold_string_data},
};
use serde_json::Value;

/// One wanted object. Its `metadata` is a map, and so are its labels and annotations if it has any.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Manifest {
    pub file: String,
    pub target: Target,
    /// Without its namespace, which is the target's.
    pub object: Value,
}

/// Whether deleting it deletes other objects too. Such an object is applied first, and is never deleted.
pub(crate) fn contains_objects(target: &Target) -> bool {
    matches!(target.kind_name().as_str(), "Namespace" | "CustomResourceDefinition.apiextensions.k8s.io")
}

pub(crate) fn parse(file: &str, bytes: &[u8], pool: &Pool) -> Result<Vec<Manifest>, String> {
    let text = decode(bytes)?;
    if text.trim().is_empty() {
        return Err("the file is empty".into());
    }
    let read = objects(file, &text, pool);
    // YAML takes such spaces for a part of a key, so a file may even parse, and lose the fields below them.
    let is_garbled = |all: &Vec<Manifest>| all.iter().any(|manifest| has_indented_key(&manifest.object));
    match no_break_indentation(&text).filter(|_| read.as_ref().map_or(true, is_garbled)) {
        Some(hint) => Err(read.err().map_or(hint.clone(), |why| format!("{hint}: {why}"))),
        None => read,
    }
}

/// Text that is copied from a web page may be indented so.
fn no_break_indentation(text: &str) -> Option<String> {
    let line =
        1 + text.lines().position(|line| line.trim_start_matches([' ', '\t', '-']).starts_with('\u{a0}'))?;
    Some(format!("line {line} is indented with no-break spaces (U+00A0); replace them with ordinary spaces"))
}

fn has_indented_key(value: &Value) -> bool {
    match value {
        Value::Object(fields) => {
            fields.iter().any(|(name, value)| name.starts_with('\u{a0}') || has_indented_key(value))
        }
        Value::Array(items) => items.iter().any(has_indented_key),
        _ => false,
    }
}

fn objects(file: &str, text: &str, pool: &Pool) -> Result<Vec<Manifest>, String> {
    let mut manifests = Vec::new();
    for mut document in documents(text)?.into_iter().filter(|document| !document.is_null()) {
        let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        let objects = match document.get_mut("items").filter(|_| is_list) {
            Some(Value::Array(items)) => std::mem::take(items),
            _ => vec![document],
        };
        for object in objects {
            let number = manifests.len() + 1;
            let prepared = expand(object, pool).and_then(prepare);
            let (target, object) = prepared.map_err(|why| format!("object {number}: {why}"))?;
            manifests.push(Manifest { file: file.into(), target, object });
        }
    }
    Ok(manifests)
}

/// UTF-8, or UTF-16 with a byte order mark, as PowerShell writes it.
fn decode(bytes: &[u8]) -> Result<String, String> {
    match UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err("it is not valid UTF-8; save it as UTF-8".into()),
    }
}

fn documents(text: &str) -> Result<Vec<Value>, String> {
    let json: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    // Kubernetes reads YAML 1.1, in which a file mode of 0644 is octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    json.or_else(|_| serde_saphyr::from_str_multiple_with_options(text, options))
        .map_err(|error| error.to_string())
}

/// Fills in placeholders after parsing, so that `1.30` stays text, and drops nulls, which set nothing.
fn expand(value: Value, pool: &Pool) -> Result<Value, String> {
    Ok(match value {
        Value::String(text) => substitute(&text, pool)?.into(),
        Value::Array(items) => items.into_iter().map(|item| expand(item, pool)).collect::<Result<_, _>>()?,
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, value)| !value.is_null());
            let expanded = set.map(|(name, value)| Ok((substitute(&name, pool)?, expand(value, pool)?)));
            Value::Object(expanded.collect::<Result<_, String>>()?)
        }
        other => other,
    })
}

fn substitute(text: &str, pool: &Pool) -> Result<String, String> {
    const OPENING: &str = "${KUBEBUS_POOL";
    let mut parts = text.split(OPENING);
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        if result.ends_with('$') {
            result.pop();
            result.extend([OPENING, part]);
            continue;
        }
        let version =
            || pool.version().ok_or(format!("it uses {OPENING}_VERSION}}, but there is no --version"));
        match part.split_once('}') {
            Some(("", rest)) => result.extend([pool.name(), rest]),
            Some(("_VERSION", rest)) => result.extend([version()?, rest]),
            Some(("_VERSION_SLUG", rest)) => result.extend([&version()?.replace('.', "-"), rest]),
            _ => {
                let name = part.split_inclusive(['}', '\n']).next().unwrap_or_default();
                return Err(format!(
                    "{OPENING}{name:.40} is no placeholder; begin it with $$ to keep it as it is"
                ));
            }
        }
    }
    Ok(result)
}

fn prepare(mut object: Value) -> Result<(Target, Value), String> {
    for field in ["apiVersion", "kind", "metadata/name"] {
        if object.pointer(&format!("/{field}")).and_then(Value::as_str).is_none_or(str::is_empty) {
            return Err(format!("{} is missing, or is not text", field.replace('/', ".")));
        }
    }
    let target = Target::of(&object);
    target.validate().map_err(|error| error.to_string())?;
    if let Some(metadata) = object["metadata"].as_object_mut() {
        if metadata.remove("namespace").is_some_and(|namespace| !namespace.is_string()) {
            return Err("metadata.namespace is not text; put it in quotes".into());
        }
        metadata.retain(|field, _| !SERVER_METADATA.contains(&field.as_str()));
    }
    for field in ["labels", "annotations"] {
        texts(&object["metadata"], field)?;
    }
    if target.is_secret() {
        texts(&object, "data")?;
        texts(&object, "stringData")?;
        fold_string_data(&mut object);
    }
    object.as_object_mut().map(|fields| fields.remove("status"));
    Ok((target, object))
}

/// The entries of a field that must be absent or a map of texts.
fn texts(parent: &Value, field: &str) -> Result<Vec<(String, String)>, String> {
    let entry = |(name, value): (&String, &Value)| match value {
        Value::String(text) => Ok((name.clone(), text.clone())),
        _ => Err(format!("the value of {name} in {field} is not text; put it in quotes")),
    };
    match &parent[field] {
        Value::Null => Ok(Vec::new()),
        Value::Object(entries) => entries.iter().map(entry).collect(),
        _ => Err(format!("{field} is not a map")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HEAD: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n";

    fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Value>, String> {
        let pool = Pool::new("config").unwrap().with_version("v1.30.2").unwrap();
        Ok(parse("f", bytes.as_ref(), &pool)?.into_iter().map(|manifest| manifest.object).collect())
    }

    #[test]
    fn placeholders_are_filled_in_names_keys_and_values_and_stay_text() {
        let text = format!(
            "{HEAD}data:\n  v: ${{KUBEBUS_POOL_VERSION}}\n  ${{KUBEBUS_POOL}}: a-${{KUBEBUS_POOL_VERSION_SLUG}}\n  \
             script: echo ${{HOME}} $${{KUBEBUS_POOL}}\n"
        );
        let filled = json!({"v": "1.30", "config": "a-1-30", "script": "echo ${HOME} ${KUBEBUS_POOL}"});
        assert_eq!(read(&text).unwrap()[0]["data"], filled);
        let unversioned = parse("f", text.as_bytes(), &Pool::new("p").unwrap());
        assert!(unversioned.unwrap_err().contains("no --version"));
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = format!("{HEAD}data:\n  text: |\n    é\n    b\n");
        let plain = read(&text).unwrap();
        let utf16: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let exported =
            text.replace("name: a", "name: a\n  uid: u\n  labels:\n  resourceVersion: '7'") + "status: {}";
        let list = json!({"apiVersion": "v1", "kind": "List", "items": plain});
        let texts = [
            format!("\u{feff}{text}"),
            text.replace('\n', "\r\n"),
            format!("---\n{text}---\n# end\n"),
            exported,
        ];
        for saved in
            texts.map(String::into_bytes).into_iter().chain([utf16, format!("{list:#}").into_bytes()])
        {
            assert_eq!(read(&saved).unwrap(), plain, "{}", String::from_utf8_lossy(&saved));
        }
    }

    #[test]
    fn modes_are_octal_and_string_data_becomes_data() {
        assert_eq!(read(format!("{HEAD}mode: 0644")).unwrap()[0]["mode"], 420);
        let secret = read(HEAD.replace("ConfigMap", "Secret") + "stringData: {a: b}").unwrap().remove(0);
        assert_eq!((&secret["data"], secret.get("stringData")), (&json!({"a": "Yg=="}), None));
    }

    #[test]
    fn a_broken_file_says_what_is_wrong() {
        let broken = [
            (" \n".into(), "empty"),
            (HEAD.replace("  ", "\u{a0}\u{a0}"), "line 4 is indented with no-break spaces"),
            (format!("{HEAD}data:\n\u{a0}\u{a0}a: b"), "line 6 is indented with no-break spaces"),
            ("just words".into(), "apiVersion is missing"),
            ("[1]".into(), "apiVersion is missing"),
            (HEAD.replace("name: a", "name: 1.30"), "metadata.name"),
            (format!("{HEAD}---\n{}", HEAD.replace("name: a", "name: a/b")), "object 2: invalid name"),
            (format!("{HEAD}  labels: {{v: 1.30}}"), "put it in quotes"),
            (format!("{HEAD}  annotations: [a]"), "annotations is not a map"),
            (format!("{HEAD}kind: Secret"), "line 5"),
            (format!("{HEAD}x: ${{KUBEBUS_POOL_VERISON}}"), "VERISON} is no placeholder"),
        ];
        for (text, expected) in broken {
            let error = read(&text).unwrap_err();
            assert!(error.contains(expected), "{text:?}: {error}");
        }
        assert!(read(b"a: caf\xe9").unwrap_err().contains("UTF-8"));
    }
}
