//! Makes values that set every key of a chart's schema.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::json::{entries, items, text};

/// Enough for both values of a boolean, and for each choice of the longest enum.
const DOCUMENTS: usize = 3;

#[derive(Default)]
pub struct Samples {
    pub documents: Vec<Value>,
    /// The keys that are set, such as `nats.storage.size`.
    pub keys: BTreeSet<String>,
    /// Texts and numbers that were given to one key alone, with that key.
    pub markers: BTreeMap<String, String>,
}

pub fn of(schema: &Value) -> Samples {
    let mut samples = Samples::default();
    for round in 0..DOCUMENTS {
        let mut values = Sampler { root: schema, round, samples: &mut samples }.value(schema, "");
        make_consistent(&mut values, round);
        samples.documents.push(values);
    }
    samples
}

/// Meets the rules that the templates have beyond the schema. The first two documents use the chart's own
/// NATS, and the third one of the user's.
fn make_consistent(values: &mut Value, round: usize) {
    // Some keys mean something only to one built-in worker.
    for worker in ["cluster-aggregator", "leader-pool", "pps-reconciler"] {
        values["workers"][worker] = values["workers"]["mine"].clone();
        values["workers"][worker]["enabled"] = true.into();
    }
    let nats = &mut values["nats"];
    nats["tls"]["enabled"] = true.into();
    nats["url"] = if round == 2 { format!("tls://{}", text(&nats["url"])).into() } else { json!("") };
    if nats["auth"]["method"] == "nkey" {
        let built_in =
            "cluster-aggregator hash-checker leader-pool lease-renewer pod-simulator pps-reconciler";
        let others = "watcher writer operator check manifests mine pool-mine";
        for identity in built_in.split(' ').chain(others.split(' ')) {
            nats["auth"]["publicKeys"][identity] = format!("U{identity}").into();
        }
    }
}

struct Sampler<'a> {
    root: &'a Value,
    round: usize,
    samples: &'a mut Samples,
}

impl Sampler<'_> {
    fn value(&mut self, schema: &Value, key: &str) -> Value {
        if let Some(pointer) = text(&schema["$ref"]).strip_prefix('#') {
            return self.value(self.root.pointer(pointer).expect("a definition"), key);
        }
        if let Some([base]) = schema["allOf"].as_array().map(Vec::as_slice) {
            return self.narrowed(base, &schema["propertyNames"]["not"]["enum"], key);
        }
        self.samples.keys.insert(key.into());
        if let Some(choices) = schema["enum"].as_array() {
            assert!(choices.len() <= DOCUMENTS, "{key} has more choices than there are documents");
            return choices[self.round % choices.len()].clone();
        }
        match text(schema["type"].get(0).unwrap_or(&schema["type"])) {
            "boolean" => (self.round != 1).into(),
            "integer" => self.marker(key, |number| number.to_string()).parse::<u64>().unwrap().into(),
            "string" => self.string(text(&schema["pattern"]), key).into(),
            "array" => json!([self.value(&schema["items"], &format!("{key}[]"))]),
            _ => self.object(schema, key),
        }
    }

    /// An object of another schema, less the properties that are ruled out.
    fn narrowed(&mut self, base: &Value, ruled_out: &Value, key: &str) -> Value {
        let pointer = text(&base["$ref"]).strip_prefix('#');
        let mut base = pointer.and_then(|pointer| self.root.pointer(pointer)).unwrap_or(base).clone();
        for name in items(ruled_out) {
            base["properties"].as_object_mut().expect("properties").remove(text(name));
        }
        self.value(&base, key)
    }

    fn object(&mut self, schema: &Value, key: &str) -> Value {
        let below = |name: &str| if key.is_empty() { name.into() } else { format!("{key}.{name}") };
        let mut object = json!({});
        for (name, property) in entries(&schema["properties"]) {
            object[name] = self.value(property, &below(name));
        }
        match &schema["additionalProperties"] {
            Value::Bool(false) => {}
            any @ Value::Object(_) => object["mine"] = self.value(any, &below("*")),
            _ => object["mine"] = self.string("", key).into(),
        }
        object
    }

    fn string(&mut self, pattern: &str, key: &str) -> String {
        if pattern.starts_with("^[A-Z]") {
            self.marker(key, |number| format!("Kind{number}"))
        } else if pattern.starts_with("^[0-9]") {
            self.marker(key, |number| format!("{number}KB"))
        } else {
            self.marker(key, |number| format!("text{number}"))
        }
    }

    /// Numbers have one length, so that no marker is part of another.
    fn marker(&mut self, key: &str, spell: impl Fn(usize) -> String) -> String {
        let marker = spell(7_000_000 + self.samples.markers.len());
        self.samples.markers.insert(marker.clone(), key.into());
        marker
    }
}
