//! `kubebus crds`: minimal CRDs of other projects' kinds, which never replace those projects' own.

use std::{io::ErrorKind, process::ExitCode, time::Duration};

use kubebus_kube::{Api, Call, Found};
use serde_json::{Value, json};

use crate::Error;

const PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const PATIENCE: Duration = Duration::from_secs(60);

/// Ends the description of each of our schemas. A label would not do: it outlives another project's CRD
/// being applied over ours, whereas the list of versions is replaced whole.
const SIGNATURE: &str = "Minimal definition by kubebus.";
const DESCRIPTION: &str = "/schema/openAPIV3Schema/description";

#[derive(clap::Args)]
#[group(id = "crds")]
#[command(mut_arg("allow_kinds", |flag| flag.hide(true)))]
pub struct Options {
    /// Install them instead of printing them, and wait until they are served
    #[arg(long, env = "KUBEBUS_INSTALL", conflicts_with = "offline")]
    install: bool,
    /// Print all of them, without asking a cluster which it has
    #[arg(long, env = "KUBEBUS_OFFLINE")]
    offline: bool,
    /// How to print them
    #[arg(short, long, env = "KUBEBUS_CRDS_OUTPUT", value_enum, default_value_t, value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    kubernetes: kubebus_kube::Options,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Yaml,
    Json,
}

/// One of our CRDs, and our earlier copy of it if the cluster has one.
struct Wanted {
    crd: Value,
    installed: Option<Value>,
}

fn definitions() -> Result<Vec<Value>, Error> {
    let mut crds = kubebus_cluster_aggregator::crds();
    crds.push(serde_saphyr::from_str(kubebus_pps_reconciler::CRD)?);
    crds.iter_mut().for_each(sign);
    Ok(crds)
}

pub async fn run(Options { install, offline, output, kubernetes }: Options) -> Result<ExitCode, Error> {
    let api = match offline {
        true => None,
        false if install || kubernetes.names_a_cluster() => Some(Api::new(&kubernetes).await?),
        false => Api::new(&kubernetes).await.ok(),
    };
    let mut wanted = Vec::new();
    for crd in definitions()? {
        let installed = match &api {
            Some(api) => get(api, name(&crd)).await.map_err(|error| match install {
                true => error,
                false => format!("{error}; --offline prints the CRDs without asking").into(),
            })?,
            None => None,
        };
        match installed {
            Some(theirs) if !is_ours(&theirs) => {
                eprintln!("{} is left as it is: the cluster has another project's", name(&crd))
            }
            installed => wanted.push(Wanted { crd, installed }),
        }
    }
    match api.filter(|_| install) {
        Some(api) => install_all(&api, wanted).await?,
        None => print(wanted.into_iter().map(manifest).collect(), output)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn name(crd: &Value) -> &str {
    crd["metadata"]["name"].as_str().unwrap_or_default()
}

fn sign(crd: &mut Value) {
    for version in crd["spec"]["versions"].as_array_mut().into_iter().flatten() {
        let description = &mut version["schema"]["openAPIV3Schema"]["description"];
        *description = format!("{} {SIGNATURE}", description.as_str().unwrap_or_default()).trim().into();
    }
}

fn is_ours(crd: &Value) -> bool {
    let is_signed = |version: &Value| {
        version.pointer(DESCRIPTION).and_then(Value::as_str).is_some_and(|text| text.ends_with(SIGNATURE))
    };
    crd["spec"]["versions"].as_array().is_some_and(|versions| versions.iter().all(is_signed))
}

/// Adds fields that keep a CRD from replacing another, because what is printed may be applied at another time or to another cluster.
fn manifest(Wanted { mut crd, installed }: Wanted) -> Value {
    // The other two fields still let this file overwrite a CRD that began as ours. If the other project has
    // replaced that one since, this field clashes with its conversion webhook, and the write is refused.
    crd["spec"]["conversion"] = json!({"strategy": "None"});
    match installed {
        // Not the resourceVersion: kubectl would record that, and fail on the next manifest that lacks it.
        Some(ours) => crd["metadata"]["uid"] = ours["metadata"]["uid"].clone(),
        // The API server accepts this field on a new object, and refuses to add it to an existing one.
        None => crd["metadata"]["deletionGracePeriodSeconds"] = 0.into(),
    }
    crd
}

fn print(crds: Vec<Value>, format: Format) -> Result<(), Error> {
    let text = match format {
        Format::Json => format!("{:#}\n", json!({"apiVersion": "v1", "kind": "List", "items": crds})),
        Format::Yaml => {
            let note = "# `uid` and `deletionGracePeriodSeconds` keep these from replacing another project's CRDs.\n\
                        # If the API server refuses either field, run `kubebus crds` against that cluster again.\n";
            note.to_owned() + &serde_saphyr::to_string_multiple(&crds)?
        }
    };
    match crate::inspect::print::write(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

async fn get(api: &Api, name: &str) -> Result<Option<Value>, Error> {
    Ok(api.get(&format!("{PATH}/{name}")).await.map_err(|error| format!("cannot look up {name}: {error}"))?)
}

async fn install_all(api: &Api, wanted: Vec<Wanted>) -> Result<(), Error> {
    for Wanted { crd, installed } in &wanted {
        let name = name(crd);
        let request = match installed {
            None => Call::post(crd.clone()).to(PATH, None),
            Some(ours) => {
                let read = json!({"resourceVersion": ours["metadata"]["resourceVersion"]});
                let patch = json!({"metadata": read, "spec": crd["spec"]});
                Call::merge_patch(patch).to(&format!("{PATH}/{name}"), None)
            }
        };
        api.call(request, PATIENCE).await.map_err(|error| format!("cannot install {name}: {error}"))?;
    }
    for Wanted { crd, .. } in &wanted {
        let late = || format!("{} is not served after {PATIENCE:?}; see its status.conditions", name(crd));
        tokio::time::timeout(PATIENCE, served(api, crd)).await.map_err(|_| late())??;
        eprintln!("{} is installed", name(crd));
    }
    Ok(())
}

/// Waits until discovery lists a CRD's kind, which is what clients go by.
async fn served(api: &Api, crd: &Value) -> Result<(), Error> {
    let spec = &crd["spec"];
    let [group, version, kind] = [&spec["group"], &spec["versions"][0]["name"], &spec["names"]["kind"]]
        .map(|part| part.as_str().unwrap_or_default());
    while !matches!(api.look_up(group, version, kind).await?, Found::Served(_)) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crd_is_ours_only_while_every_version_is() {
        for mut crd in definitions().unwrap() {
            assert!(is_ours(&crd), "{}", name(&crd));
            crd["spec"]["versions"].as_array_mut().unwrap().push(json!({"name": "v2"}));
            assert!(!is_ours(&crd));
        }
    }
}
