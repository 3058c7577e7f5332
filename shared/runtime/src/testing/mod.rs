//! Testing a worker's decisions with no server.
//!
//! ```
//! use kubebus_runtime::{Feed, Metadata, Plan, Worker, testing::Offline};
//! use serde_json::json;
//!
//! #[derive(serde::Deserialize, PartialEq)]
//! struct Pod {
//!     metadata: Metadata,
//! }
//!
//! let mut worker = Worker::new("labeller", "1.0.0");
//! let pods = worker.feed::<Pod>(Feed::new("v1", "Pod")).keys(|pod| [pod.key()]).build();
//! let mut test = Offline::new(worker, move |cx| {
//!     let Some(pod) = cx.get(&pods, cx.key())? else { return Ok(Plan::none()) };
//!     let label = || pod.patch(json!({"metadata": {"labels": {"team": "none"}}}));
//!     Ok(Plan::none().write_if(!pod.metadata.labels.contains_key("team"), label))
//! });
//! test.add_yaml("{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: web}}")?;
//! assert_eq!(test.pass("shop/web")?.intents.len(), 1);
//! test.settle()?;
//! assert_eq!(test.get("Pod", "shop/web").unwrap()["metadata"]["labels"]["team"], "none");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod objects;
mod offline;
mod replay;
#[cfg(test)]
mod tests;
mod writes;

pub use offline::{Error, Offline};

pub use crate::model::RecordedPass;
