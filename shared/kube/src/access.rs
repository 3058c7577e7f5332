//! Asking the API server what RBAC allows.

use std::time::Duration;

use kubebus_protocol::Rule;
use serde_json::{Value, json};

use crate::{Api, Call, Failure};

impl Api {
    /// Whether `user` may use `verb` on what `rule` names. With no user, it is asked of this client's own.
    pub async fn allows(
        &self,
        user: Option<&str>,
        verb: &str,
        Rule { group, resource, namespace, .. }: Rule<'_>,
        timeout: Duration,
    ) -> Result<bool, Failure> {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let review = json!({"spec": {"resourceAttributes": {
            "verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace,
        }}});
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        let review: Value = self.call(Call::post(review).to(path, user), timeout).await?.json()?;
        Ok(review["status"]["allowed"] == true)
    }
}
