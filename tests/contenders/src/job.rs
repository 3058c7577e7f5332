//! The job of a pod controller: copy the label `ask/NAME` to the annotation `answer/NAME`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

pub struct Job {
    label: String,
    annotation: String,
}

impl Job {
    pub fn new(name: &str) -> Self {
        Self { label: format!("ask/{name}"), annotation: format!("answer/{name}") }
    }

    /// The merge patch that a pod needs, if any.
    pub fn patch(
        &self,
        labels: &BTreeMap<String, String>,
        annotations: &BTreeMap<String, String>,
    ) -> Option<Value> {
        let asked =
            labels.get(&self.label).filter(|asked| annotations.get(&self.annotation) != Some(asked))?;
        Some(json!({"metadata": {"annotations": {&self.annotation: asked}}}))
    }
}
