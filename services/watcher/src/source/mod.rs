//! Listing and watching one feed on the API server.
//!
//! kube's `watcher` is not used: it hides the resourceVersion, which marks and restores of etcd need.

mod list;
mod watch;

use std::time::Duration;

use http::{Request, header::ACCEPT};
use kubebus_kube::{Api, Resource, query};
use kubebus_protocol::Feed;
pub(crate) use list::{Page, Pager};
pub(crate) use watch::Event;

const OPEN_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Source {
    pub api: Api,
    pub feed: Feed,
    pub resource: Resource,
}

impl Source {
    fn request(
        &self,
        parameters: &[(&str, &str)],
        metadata_kind: Option<&str>,
    ) -> http::Result<Request<Vec<u8>>> {
        let path = self.resource.path(&self.feed.namespace, "") + &query(parameters);
        let form = metadata_kind.map(|kind| format!("application/json;as={kind};g=meta.k8s.io;v=v1,"));
        Request::get(path).header(ACCEPT, form.unwrap_or_default() + "application/json").body(Vec::new())
    }
}
