//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::objects::Reference;

pub(crate) fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub(crate) fn reference(api_version: &str, kind: &str, name: &str) -> Reference {
    Reference { api_version: api_version.into(), kind: kind.into(), name: name.into() }
}

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}
