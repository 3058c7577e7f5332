//! The job of a pod controller: copy the label `ask/NAME` to the annotation `answer/NAME`.

use serde_json::{Value, json};

pub struct Job {
    pub label: String,
    pub annotation: String,
}

impl Job {
    pub fn new(name: &str) -> Self {
        Self { label: format!("ask/{name}"), annotation: format!("answer/{name}") }
    }

    /// The merge patch that a pod needs, if any.
    pub fn patch(&self, asked: Option<&String>, answered: Option<&String>) -> Option<Value> {
        let asked = asked.filter(|_| asked != answered)?;
        Some(json!({"metadata": {"annotations": {&self.annotation: asked}}}))
    }
}
