//! Asking the API server what RBAC allows.

use std::time::Duration;

use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::{Api, Failure};

/// One thing that RBAC allows or not.
#[derive(Clone, Copy, Debug)]
pub struct Right<'a> {
    /// Such as `get`.
    pub verb: &'a str,
    /// The API group; empty for the core group.
    pub group: &'a str,
    /// Such as `pods` or `pods/status`.
    pub resource: &'a str,
    /// Empty for all namespaces.
    pub namespace: &'a str,
}

impl Api {
    /// Whether `user` has a right. With no user, it is asked of this client's own.
    pub async fn allows(
        &self,
        user: Option<&str>,
        right: Right<'_>,
        timeout: Duration,
    ) -> Result<bool, Failure> {
        let Right { verb, group, resource, namespace } = right;
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let review = json!({"spec": {"resourceAttributes": {
            "verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace,
        }}});
        let mut request = Request::post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
            .header(CONTENT_TYPE, "application/json");
        if let Some(user) = user {
            request = request.header("Impersonate-User", user);
        }
        let answer = self.call(request.body(review.to_string().into_bytes()), timeout).await?;
        let review: Value = serde_json::from_slice(&answer.body).map_err(Failure::garbled)?;
        Ok(review["status"]["allowed"] == true)
    }
}
