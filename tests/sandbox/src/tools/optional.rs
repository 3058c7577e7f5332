//! Programs that only some tests and checks need.

use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use super::{CONDA_CLIENTS, Error, Package, cache_dir, cached, cargo, conda, go, on_path, run};

const PROMETHEUS: Package = Package {
    name: "prometheus",
    version: "2.34.0",
    build: "ha8f183a_0.tar.bz2",
    sha256: "8fa3d0b91d722c2e98ce9f74f497f9e5a7134f60cd9454766a84bd887b948954",
};
const HELM: Package = Package {
    name: "kubernetes-helm",
    version: "4.2.0",
    build: "h519d9b9_0.conda",
    sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
};
const KUBERNETES_NODE: Package = Package {
    name: "kubernetes-node",
    version: "1.34.3",
    build: "h6950dcc_0.conda",
    sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
};
const PYTHON: Package = Package {
    name: "python",
    version: "3.15.1",
    build: "h6e52b48_100_cp315.conda",
    sha256: "4e6119d277912509cfb7d68788533ca6d53e30322ff0fdcf4d8bafd60b0d6f2d",
};
const FAKETIME: Package = Package {
    name: "libfaketime",
    version: "0.9.8",
    build: "h516909a_0.tar.bz2",
    sha256: "9b076cb09e518f170612d4bbb7603aa3f64b0946a826198cf54d967df707e65f",
};
const CURRENT_ETCD_VERSION: &str = "3.6.17";
const JAEGER_VERSION: &str = "1.75.0";
/// The smallest of Jaeger's programs that both takes OTLP and answers queries.
const JAEGER_PACKAGE: &str = "github.com/jaegertracing/jaeger/cmd/all-in-one";

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The library that, in `LD_PRELOAD`, shifts a program's wall clock.
pub fn faketime() -> Result<PathBuf, Error> {
    let bin = conda(&format!("libfaketime-{}", FAKETIME.version), &[FAKETIME])?;
    Ok(bin.with_file_name("lib").join("faketime/libfaketimeMT.so.1"))
}

/// `helm`.
pub fn helm() -> Result<PathBuf, Error> {
    conda(&format!("helm-{}", HELM.version), &[HELM])
}

/// `kubelet`, `kubeadm` and `kube-proxy`.
pub fn kubelet() -> Result<PathBuf, Error> {
    conda(&format!("kubelet-{}", KUBERNETES_NODE.version), &[KUBERNETES_NODE])
}

/// `prometheus` and `promtool`.
pub fn prometheus() -> Result<PathBuf, Error> {
    conda(&format!("prometheus-{}", PROMETHEUS.version), &[PROMETHEUS])
}

/// `jaeger`. It is built unoptimised, which is quicker and serves a demo as well.
pub fn jaeger() -> Result<PathBuf, Error> {
    let quick = ["-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w"];
    build_as_dependency("jaeger", JAEGER_PACKAGE, JAEGER_VERSION, &quick)
}

/// A newer `etcd` than conda-forge has, with which the API server lists from its cache. It takes minutes to build.
pub fn current_etcd() -> Result<PathBuf, Error> {
    build_as_dependency("etcd", "go.etcd.io/etcd/server/v3", CURRENT_ETCD_VERSION, &[])
}

/// Builds a Go program whose module has a replace directive, which `go install` refuses.
fn build_as_dependency(
    program: &str,
    package: &str,
    version: &str,
    flags: &[&str],
) -> Result<PathBuf, Error> {
    cached(&cache_dir()?, &format!("{program}-{version}"), |prefix| {
        fs::create_dir_all(prefix).map_err(|source| Error::Cache { path: prefix.into(), source })?;
        let step = |what: &str, args: &[&str]| {
            run(&format!("{what} {program}"), go()?.args(args).current_dir(prefix))
        };
        step("preparing to build", &["mod", "init", "tool"])?;
        step("downloading", &["get", "-tool", &format!("{package}@v{version}")])?;
        step("building", &[&["build"], flags, &["-o", &format!("bin/{program}"), package]].concat())
    })
}

/// A virtual environment with `python`, and what these files pin. A relative path starts at
/// `examples/python-worker`.
pub fn python(requirements: &[&str]) -> Result<PathBuf, Error> {
    let files = requirements.iter().map(|file| repository().join("examples/python-worker").join(file));
    let (files, mut pins) = (Vec::from_iter(files), DefaultHasher::new());
    files.iter().for_each(|file| fs::read(file).unwrap_or_default().hash(&mut pins));
    cached(&cache_dir()?, &format!("python-{:016x}", pins.finish()), |prefix| {
        run("making a Python environment", Command::new(interpreter()?).args(["-m", "venv"]).arg(prefix))?;
        let mut pip = Command::new(prefix.join("bin/python"));
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]);
        for file in &files {
            pip.arg("--requirement").arg(file);
        }
        run("installing Python packages", &mut pip)
    })
}

/// The command that runs a Python program with the package in `shared/python`.
pub fn python_worker(script: &Path) -> Result<Vec<OsString>, Error> {
    let mut package = OsString::from("PYTHONPATH=");
    package.push(repository().join("shared/python"));
    Ok(vec!["env".into(), package, interpreter()?.into(), script.into()])
}

/// Builds the Go program at this path in the repository into `folder`, and returns its path.
pub fn go_build(source: &str, folder: &Path) -> Result<PathBuf, Error> {
    let name = source.rsplit('/').next().unwrap_or(source);
    let (program, mut go) = (folder.join(name), go()?);
    go.args(["build", "-buildvcs=false", "-o"]).arg(&program).current_dir(repository().join(source));
    run(&format!("building {name}"), &mut go).map(|()| program)
}

fn interpreter() -> Result<PathBuf, Error> {
    let will_do = |python: &PathBuf| {
        let check = "import ensurepip, sys; sys.exit(sys.version_info < (3, 11))";
        Command::new(python).args(["-c", check]).output().is_ok_and(|output| output.status.success())
    };
    if let Some(python) = on_path("python3").filter(will_do) {
        return Ok(python);
    }
    CONDA_CLIENTS.into_iter().find_map(on_path).ok_or(Error::NoPython)?;
    Ok(conda(&format!("python-{}", PYTHON.version), &[PYTHON])?.join("python"))
}

/// Builds `targets` of this workspace with the caller's profile, and returns the path of the program `name`.
pub fn cargo_build(targets: &[&str], name: &str) -> Result<PathBuf, Error> {
    let failed = |cause: String| Error::Step { step: format!("building {name}"), cause };
    let mut cargo = cargo();
    cargo.args(["build", "--message-format=json-render-diagnostics"]).args(targets);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    let output = cargo.current_dir(repository()).stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| failed(format!("cannot run cargo: {error}")))?;
    let built = String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from));
    built.filter(|_| output.status.success()).ok_or_else(|| failed(output.status.to_string()))
}
