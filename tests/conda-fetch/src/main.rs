//! Unpacks pinned conda-forge packages into a directory, for a machine with no conda client.
//!
//! It solves no dependencies, rewrites no paths and runs no install scripts: enough for Go programs.

use std::error::Error;
use std::io::Cursor;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use rattler_conda_types::{Channel, ChannelConfig};
use sha2::{Digest, Sha256};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const USAGE: &str = "usage: conda-fetch DIRECTORY [PLATFORM/ARCHIVE SHA256]...";
const LARGEST_ARCHIVE: u64 = 500 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30 * 60);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    match run(&std::env::args().skip(1).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("conda-fetch: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &[String]) -> Result<()> {
    let (directory, pins) = args.split_first().ok_or(USAGE)?;
    let (pins, []) = pins.as_chunks() else { return Err(USAGE.into()) };
    let channel = Channel::from_name("conda-forge", &ChannelConfig::default_with_root_dir(directory.into()));
    let agent = agent();
    for [archive, sha256] in pins {
        eprintln!("conda-fetch: {archive}");
        download(&agent, &format!("{}{archive}", channel.base_url.as_str()), sha256)
            .and_then(|bytes| unpack(archive, &bytes, Path::new(directory)))
            .map_err(|error| format!("{archive}: {error}"))?;
    }
    Ok(())
}

#[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder().tls_config(tls.build());
    config.timeout_connect(Some(CONNECT_TIMEOUT)).timeout_global(Some(DOWNLOAD_TIMEOUT)).build().into()
}

fn download(agent: &Agent, url: &str, sha256: &str) -> Result<Vec<u8>> {
    let bytes = agent.get(url).call()?.into_body().into_with_config().limit(LARGEST_ARCHIVE).read_to_vec()?;
    let actual = hex::encode(Sha256::digest(&bytes));
    if actual != sha256 {
        return Err(format!("its SHA-256 is {actual}, but {sha256} is pinned").into());
    }
    Ok(bytes)
}

/// An archive is a `.tar.bz2`, or a `.conda`: a zip whose member `pkg-NAME.tar.zst` holds the files.
fn unpack(archive: &str, bytes: &[u8], directory: &Path) -> Result<()> {
    let file_name = archive.rsplit('/').next().unwrap_or(archive);
    match file_name.strip_suffix(".conda") {
        Some(name) => {
            let mut zip = zip::ZipArchive::new(Cursor::new(bytes))?;
            let files = zip.by_name(&format!("pkg-{name}.tar.zst"))?;
            tar::Archive::new(zstd::Decoder::new(files)?).unpack(directory)?;
        }
        None => tar::Archive::new(bzip2::read::MultiBzDecoder::new(bytes)).unpack(directory)?,
    }
    Ok(())
}
