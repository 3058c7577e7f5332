//! What a leader does about one object. This is where an older term yields to a newer one.
//!
//! Every write is conditional on the version that was judged here, and a new leader's first round changes
//! the version of all the pool's objects. So a write decided in an older term cannot land after that round.

use kubebus_runtime::{
    Intent, Target, Verb,
    election::Pool,
    json::{content, replacing},
    protocol::{names::sha256_hex, pool::TERM_ANNOTATION},
};
use serde_json::{Value, json};

use super::manifest::contains_objects;

pub(crate) const POOL_LABEL: &str = "kubebus.io/pool";
const VERSION_LABEL: &str = "kubebus.io/pool-version";
/// The SHA-256 of the manifest last applied.
const CHECKSUM_ANNOTATION: &str = "kubebus.io/checksum";
/// The names of the fields that it set, without their values, so that the next can remove them.
const FIELDS_ANNOTATION: &str = "kubebus.io/fields";

/// One term of one pool.
pub(crate) struct Leader<'a> {
    pub pool: &'a Pool,
    pub term: u64,
}

fn label<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    object["metadata"]["labels"][name].as_str()
}

fn annotation<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][name].as_str()
}

pub(crate) fn metadata<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap_or_default()
}

fn term_of(object: &Value) -> Option<u64> {
    annotation(object, TERM_ANNOTATION)?.parse().ok()
}

fn against(verb: Verb, live: &Value, body: Value) -> Intent {
    Intent::new(verb, Target::of(live), body)
        .against(metadata(live, "uid"), metadata(live, "resourceVersion"))
}

/// Whether `live` has all that `wanted` sets. Lists must be equally long, as a patch replaces them whole.
fn contains(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(name, value)| contains(&live[name], value))
        }
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        _ => live == wanted,
    }
}

fn field_names(value: &Value) -> Value {
    let fields = value.as_object().into_iter().flatten();
    Value::Object(fields.map(|(name, value)| (name.clone(), field_names(value))).collect())
}

impl Leader<'_> {
    fn owns(&self, live: &Value) -> bool {
        (label(live, POOL_LABEL), label(live, VERSION_LABEL)) == (Some(self.pool.name()), self.pool.version())
    }

    /// The older version of this pool that an object belongs to.
    pub fn predecessor<'v>(&self, live: &'v Value) -> Option<&'v str> {
        let numbers =
            |version: &str| version.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u64>>>();
        let theirs =
            label(live, VERSION_LABEL).filter(|_| label(live, POOL_LABEL) == Some(self.pool.name()))?;
        (numbers(theirs)? < numbers(self.pool.version()?)?).then_some(theirs)
    }

    /// The write that makes a predecessor's object this version's, in place. Its term was one of another Lease.
    pub fn take_over(
        &self,
        target: &Target,
        manifest: &Value,
        live: &Value,
    ) -> Result<Option<Intent>, String> {
        let mut ours = live.clone();
        ours["metadata"]["labels"][VERSION_LABEL] = self.pool.version().into();
        ours["metadata"]["annotations"][TERM_ANNOTATION] = Value::Null;
        let reason =
            format!("it is taken over from version {}", label(live, VERSION_LABEL).unwrap_or_default());
        Ok(self.apply(target, manifest, Some(&ours), None)?.map(|mut intent| {
            intent.body["metadata"]["labels"][VERSION_LABEL] = self.pool.version().into();
            intent.because(reason)
        }))
    }

    fn check_term(&self, live: &Value) -> Result<(), String> {
        match term_of(live).filter(|term| *term > self.term) {
            Some(newer) => Err(format!(
                "it was written in term {newer}, which is after this leader's {}; if it came from another \
                 cluster, remove its {TERM_ANNOTATION} annotation",
                self.term
            )),
            None => Ok(()),
        }
    }

    /// Writes this term on an object. That changes its version, which stops any write of an older term.
    fn stamp(&self, live: &Value) -> Intent {
        let stamp = json!({"metadata": {"annotations": {TERM_ANNOTATION: self.term.to_string()}}});
        against(Verb::Patch, live, stamp).because(format!("term {} began", self.term))
    }

    /// The write that makes `live` what `manifest` asks for, if one is needed. `settled` is the
    /// [`content`] that this term's last write left, which differs from the manifest wherever the API
    /// server rewrites a value.
    pub fn apply(
        &self,
        target: &Target,
        manifest: &Value,
        live: Option<&Value>,
        settled: Option<&Value>,
    ) -> Result<Option<Intent>, String> {
        let mut wanted = manifest.clone();
        wanted.sort_all_objects();
        let checksum = sha256_hex(wanted.to_string().as_bytes());
        let fields = field_names(&wanted).to_string();
        let term = self.term.to_string();
        let labels = &mut wanted["metadata"]["labels"];
        labels[POOL_LABEL] = self.pool.name().into();
        match self.pool.version() {
            Some(version) => labels[VERSION_LABEL] = version.into(),
            None => _ = labels.as_object_mut().map(|labels| labels.remove(VERSION_LABEL)),
        }
        for (name, value) in
            [(TERM_ANNOTATION, &term), (CHECKSUM_ANNOTATION, &checksum), (FIELDS_ANNOTATION, &fields)]
        {
            wanted["metadata"]["annotations"][name] = value.as_str().into();
        }
        let Some(live) = live else {
            return Ok(Some(Intent::new(Verb::Create, target.clone(), wanted).because("it is missing")));
        };
        let same_manifest = annotation(live, CHECKSUM_ANNOTATION) == Some(&checksum);
        // If this term wrote the object, wrong pool labels are drift. Otherwise they name another owner.
        let stamped = annotation(live, TERM_ANNOTATION) == Some(&term);
        if let Some(pool) = label(live, POOL_LABEL).filter(|_| !self.owns(live) && !stamped) {
            let owner =
                [Some(pool), label(live, VERSION_LABEL)].into_iter().flatten().collect::<Vec<_>>().join(" ");
            let or = if self.predecessor(live).is_some() { ", or give --take-over" } else { "" };
            let why =
                format!("it belongs to the pool {owner}; put ${{KUBEBUS_POOL_VERSION}} in its name{or}");
            // Its owner would delete it on retiring, so only what is never deleted can be shared.
            return if same_manifest && contains_objects(target) { Ok(None) } else { Err(why) };
        }
        self.check_term(live)?;
        let mut restamped = live.clone();
        restamped["metadata"]["annotations"][TERM_ANNOTATION] = term.as_str().into();
        if !stamped && contains(&restamped, &wanted) {
            // The whole manifest would replace lists, and so erase what others added to their items.
            return Ok(Some(self.stamp(live)));
        }
        let reason = match (same_manifest, stamped) {
            (true, true) if contains(live, &wanted) || settled == Some(&content(live)) => return Ok(None),
            (true, true) => "it drifted".into(),
            (true, false) => format!("term {term} began"),
            (false, _) => "its manifest changed".into(),
        };
        let old = annotation(live, FIELDS_ANNOTATION).and_then(|fields| serde_json::from_str(fields).ok());
        Ok(Some(against(Verb::Patch, live, replacing(&old.unwrap_or_default(), wanted)).because(reason)))
    }

    /// The write for an object that no manifest was found to ask for. Unless it may be pruned, it is
    /// only stamped, so that it is fenced too.
    pub fn leftover(&self, live: &Value, prune: bool) -> Result<Option<Intent>, String> {
        // Controllers copy labels to objects of their own, such as Endpoints.
        if !self.owns(live) || term_of(live).is_none() || !metadata(live, "deletionTimestamp").is_empty() {
            return Ok(None);
        }
        self.check_term(live)?;
        let has_owner =
            live["metadata"]["ownerReferences"].as_array().is_some_and(|owners| !owners.is_empty());
        Ok(if has_owner {
            None
        } else if !prune {
            (term_of(live) != Some(self.term)).then(|| self.stamp(live))
        } else if contains_objects(&Target::of(live)) {
            let unmarked = json!({"metadata": {
                "labels": {POOL_LABEL: null, VERSION_LABEL: null},
                "annotations": {TERM_ANNOTATION: null, CHECKSUM_ANNOTATION: null, FIELDS_ANNOTATION: null},
            }});
            Some(
                against(Verb::Patch, live, unmarked)
                    .because("it is unwanted, but is kept for what it may hold"),
            )
        } else {
            Some(against(Verb::Delete, live, Value::Null).propagation("Background").because("it is unwanted"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(version: &str) -> Pool {
        Pool::new("p").unwrap().with_version(version).unwrap()
    }

    fn manifest(data: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": data})
    }

    fn apply(
        version: &str,
        term: u64,
        manifest: &Value,
        live: Option<&Value>,
    ) -> Result<Option<Intent>, String> {
        Leader { pool: &pool(version), term }.apply(&Target::of(manifest), manifest, live, None)
    }

    /// As version 1.30 left it in term 5.
    fn applied(manifest: &Value) -> Value {
        let mut live = apply("1.30", 5, manifest, None).unwrap().unwrap().body;
        live["metadata"]["uid"] = "u".into();
        live["metadata"]["resourceVersion"] = "9".into();
        live
    }

    fn leftover(version: &str, term: u64, live: &Value, prune: bool) -> Result<Option<Verb>, String> {
        Ok(Leader { pool: &pool(version), term }.leftover(live, prune)?.map(|intent| intent.verb))
    }

    #[test]
    fn an_older_term_never_overwrites_or_deletes_and_a_newer_one_stamps() {
        let wanted = manifest(json!({"a": "1"}));
        let live = applied(&wanted);
        assert!(apply("1.30", 4, &manifest(json!({})), Some(&live)).unwrap_err().contains("term 5"));
        assert!(leftover("1.30", 4, &live, true).is_err());
        assert_eq!(apply("1.30", 5, &wanted, Some(&live)), Ok(None));
        let stamp = apply("1.30", 6, &wanted, Some(&live)).unwrap().unwrap();
        assert_eq!((term_of(&stamp.body), &*stamp.uid, &*stamp.resource_version), (Some(6), "u", "9"));
        assert_eq!(leftover("1.30", 6, &live, false), Ok(Some(Verb::Patch)));
        assert_eq!(leftover("1.30", 5, &live, false), Ok(None));
    }

    #[test]
    fn drift_is_found_by_content_though_the_checksum_is_untouched() {
        let wanted = manifest(json!({"a": "1"}));
        let mut live = applied(&wanted);
        live["data"]["theirs"] = "x".into();
        assert_eq!(apply("1.30", 5, &wanted, Some(&live)), Ok(None));
        live["data"]["a"] = "2".into();
        assert_eq!(apply("1.30", 5, &wanted, Some(&live)).unwrap().unwrap().body["data"], json!({"a": "1"}));

        let leader = Leader { pool: &pool("1.30"), term: 5 };
        let rewritten = leader.apply(&Target::default(), &wanted, Some(&live), Some(&content(&live)));
        assert_eq!(rewritten, Ok(None), "what the API server made of our own write is not drift");
    }

    #[test]
    fn a_new_term_keeps_what_others_added_inside_lists() {
        let wanted = manifest(json!([{"name": "hook"}]));
        let mut live = applied(&wanted);
        live["data"][0]["caBundle"] = "injected".into();
        let stamp = apply("1.30", 6, &wanted, Some(&live)).unwrap().unwrap();
        assert_eq!(stamp.body, json!({"metadata": {"annotations": {TERM_ANNOTATION: "6"}}}));
    }

    #[test]
    fn a_field_dropped_from_the_file_is_removed() {
        let live = applied(&manifest(json!({"a": "1", "b": "2"})));
        let patch = apply("1.30", 5, &manifest(json!({"a": "1"})), Some(&live)).unwrap().unwrap();
        assert_eq!(patch.body["data"], json!({"a": "1", "b": null}));
    }

    #[test]
    fn another_version_s_object_is_never_touched() {
        let wanted = manifest(json!({"a": "1"}));
        let live = applied(&wanted);
        assert!(apply("1.31", 9, &wanted, Some(&live)).is_err(), "retiring 1.30 would delete it");
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}});
        assert_eq!(apply("1.31", 9, &namespace, Some(&applied(&namespace))), Ok(None));
        assert!(apply("1.31", 9, &manifest(json!({})), Some(&live)).unwrap_err().contains("pool p 1.30"));
        assert_eq!(leftover("1.31", 9, &live, true), Ok(None));
    }

    #[test]
    fn only_a_newer_version_takes_over_and_it_drops_the_older_one_s_fields() {
        let live = applied(&manifest(json!({"old": "1"})));
        let older = |version| Leader { pool: &pool(version), term: 1 }.predecessor(&live);
        assert_eq!(["1.4", "1.30", "1.100"].map(older), [None, None, Some("1.30")]);
        let wanted = manifest(json!({"new": "1"}));
        assert!(apply("1.31", 9, &wanted, Some(&live)).unwrap_err().contains("--take-over"));
        for (wanted, data) in
            [(wanted, json!({"old": null, "new": "1"})), (manifest(json!({"old": "1"})), Value::Null)]
        {
            let taken = Leader { pool: &pool("1.31"), term: 2 }.take_over(&Target::default(), &wanted, &live);
            let body = taken.unwrap().unwrap().body;
            assert_eq!(
                (label(&body, VERSION_LABEL), term_of(&body), &body["data"]),
                (Some("1.31"), Some(2), &data)
            );
        }
    }

    #[test]
    fn only_what_was_applied_and_holds_nothing_of_others_is_deleted() {
        let live = applied(&manifest(json!({})));
        assert_eq!(leftover("1.30", 5, &live, true), Ok(Some(Verb::Delete)));
        let changed = |pointer: &[&str], value: Value| {
            let mut live = live.clone();
            *pointer.iter().fold(&mut live, |parent, field| &mut parent[field]) = value;
            leftover("1.30", 5, &live, true)
        };
        assert_eq!(changed(&["metadata", "annotations"], json!({})), Ok(None));
        assert_eq!(changed(&["metadata", "ownerReferences"], json!([{}])), Ok(None));
        assert_eq!(changed(&["kind"], "Namespace".into()), Ok(Some(Verb::Patch)));
    }
}
