//! Finding where a kind is served.

use http::{Request, header::ACCEPT};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIGroupList, APIResourceList};
use kube::core::discovery::v2::{ACCEPT_AGGREGATED_DISCOVERY_V2, APIGroupDiscovery, APIGroupDiscoveryList};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{Api, Failure, api::SHORT_CALL};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A kind as the API server serves it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resource {
    /// `v1`, `apps/v1`.
    pub api_version: String,
    /// Its name in URLs and in RBAC rules.
    pub plural: String,
    /// Whether its objects are in namespaces.
    pub namespaced: bool,
    /// Such as `status`.
    pub subresources: Vec<String>,
}

/// What discovery says about a kind.
#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    /// It is served as asked.
    Served(Resource),
    /// It is served, so it may have objects, but only at another version, such as this.
    Elsewhere(String),
    /// The cluster has no such kind.
    Absent,
}

fn root(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

impl Resource {
    /// The path of a collection, or with a `name` of an object. `namespace` may be empty.
    pub fn path(&self, namespace: &str, name: &str) -> String {
        let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        let slash = if name.is_empty() { "" } else { "/" };
        format!(
            "{}{scope}/{}{slash}{}",
            root(&self.api_version),
            self.plural,
            utf8_percent_encode(name, SEGMENT)
        )
    }
}

impl Api {
    /// Looks for a kind at `version`, or if that is empty at the most preferred version that has it.
    ///
    /// Absence needs proof. A 404 is none, as a proxy can give one, and a server that is starting leaves
    /// custom kinds out. So a kind is absent only if a server that is ready lists what it has, without it.
    pub async fn find(&self, group: &str, version: &str, kind: &str) -> Result<Found, Failure> {
        match self.look_up(group, version, kind).await? {
            Found::Absent => {
                self.check_ready().await?;
                let APIGroupList { groups } = self.fetch("/apis").await?;
                if groups.is_empty() {
                    return Err(Failure::garbled("it lists no API groups"));
                }
                match groups.into_iter().find(|listed| listed.name == group) {
                    None if !group.is_empty() => Ok(Found::Absent),
                    listed => self.search(listed, version, kind).await,
                }
            }
            found => Ok(found),
        }
    }

    /// As [`Self::find`], but absence is not confirmed: for seeing whether an absent kind has arrived.
    pub async fn look_up(&self, group: &str, version: &str, kind: &str) -> Result<Found, Failure> {
        if group.is_empty() {
            return self.search(None, version, kind).await;
        }
        match self.get::<APIGroup>(&format!("/apis/{group}")).await? {
            Some(found) if found.name == group => match self.search(Some(found), version, kind).await {
                // A new group names its version a moment before that version is served.
                Err(failure) if failure.code() == 404 => Ok(Found::Absent),
                found => found,
            },
            _ => Ok(Found::Absent),
        }
    }

    /// Looks for a kind in each version of a group, or of the core group.
    async fn search(&self, group: Option<APIGroup>, version: &str, kind: &str) -> Result<Found, Failure> {
        let mut versions = match group {
            Some(group) => {
                group.versions.into_iter().map(|served| (served.version, served.group_version)).collect()
            }
            None => vec![("v1".to_owned(), "v1".to_owned())],
        };
        versions.sort_by_key(|(served, _)| served != version);
        for (served, api_version) in versions {
            let APIResourceList { resources, group_version } = self.fetch(&root(&api_version)).await?;
            if group_version != api_version {
                return Err(Failure::garbled(format_args!("it does not list the kinds of {api_version}")));
            }
            let Some(entry) = resources.iter().find(|entry| entry.kind == kind && !entry.name.contains('/'))
            else {
                continue;
            };
            if !version.is_empty() && served != version {
                return Ok(Found::Elsewhere(api_version));
            }
            let below =
                resources.iter().filter_map(|other| other.name.strip_prefix(&entry.name)?.strip_prefix('/'));

            return Ok(Found::Served(Resource {
                api_version,
                plural: entry.name.clone(),
                namespaced: entry.namespaced,
                subresources: below.map(String::from).collect(),
            }));
        }
        Ok(Found::Absent)
    }

    /// Every API group with all its kinds, in the order that kubectl prefers. The answer is large, so use
    /// [`Self::find`] for a kind whose group is known.
    pub async fn groups(&self) -> Result<Vec<APIGroupDiscovery>, Failure> {
        let mut groups = Vec::new();
        for root in ["/api", "/apis"] {
            let request = Request::get(root).header(ACCEPT, ACCEPT_AGGREGATED_DISCOVERY_V2).body(Vec::new());
            groups.extend(self.call(request, SHORT_CALL).await?.json::<APIGroupDiscoveryList>()?.items);
        }
        Ok(groups)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_one_segment_of_a_path() {
        let resource = |api_version: &str| Resource {
            api_version: api_version.into(),
            plural: "xs".into(),
            namespaced: true,
            subresources: vec![],
        };
        assert_eq!(resource("v1").path("", ""), "/api/v1/xs");
        assert_eq!(resource("g/v1").path("n", "a b?c#d.e"), "/apis/g/v1/namespaces/n/xs/a%20b%3Fc%23d.e");
    }
}
