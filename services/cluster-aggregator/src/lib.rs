//! Keeps the status of Cluster API Clusters in step with everything below them.
#![allow(dead_code)]

mod contract;
mod crds;
mod objects;
mod status;

pub use crds::crds;
