//! Credentials and TLS for NATS. Their files are read again for each connection, so a renewal needs no restart.

use std::path::Path;

use async_nats::{Auth, AuthError, ConnectOptions, ServerAddr};
use nkeys::KeyPair;
use percent_encoding::percent_decode_str;

use crate::{Error, Options};

/// The client's settings for logging in. It fails if a file is unusable now.
pub(crate) fn connect_options(options: &Options, servers: &[ServerAddr]) -> Result<ConnectOptions, Error> {
    let in_url = servers.iter().find(|server| server.username().is_some()).cloned();
    credentials(options, in_url.as_ref(), &[])?;
    let flags = options.clone();
    let mut connect = ConnectOptions::with_auth_callback(move |nonce| {
        std::future::ready(credentials(&flags, in_url.as_ref(), &nonce).map_err(AuthError::new))
    });
    if let Some(file) = &options.nats_ca_file {
        read("--nats-ca-file", file)?;
        connect = connect.add_root_certificates(file.clone()).require_tls(true);
    }
    if let (Some(cert), Some(key)) = (&options.nats_cert_file, &options.nats_key_file) {
        read("--nats-cert-file", cert)?;
        read("--nats-key-file", key)?;
        connect = connect.add_client_certificate(cert.clone(), key.clone());
    }
    Ok(if options.nats_tls_first { connect.tls_first() } else { connect })
}

/// The answer to a server that asks for `nonce` to be signed.
fn credentials(options: &Options, in_url: Option<&ServerAddr>, nonce: &[u8]) -> Result<Auth, Error> {
    let mut auth = Auth::new();
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    match in_url.map(|server| (server.username().map(decoded), server.password().map(decoded))) {
        Some((user, password @ Some(_))) => (auth.username, auth.password) = (user, password),
        Some((token, None)) => auth.token = token,
        None => {}
    }
    if let (Some(user), Some(file)) = (&options.nats_user, &options.nats_password_file) {
        (auth.username, auth.password) = (Some(user.clone()), Some(read("--nats-password-file", file)?));
    }
    let sign = |seed: &str| {
        let key = KeyPair::from_seed(seed.trim()).ok()?;
        Some((key.public_key(), key.sign(nonce).ok()?))
    };
    let is_not = |what: &str, file: &Path| Error::Config(format!("{} is not {what}", file.display()));
    if let Some(file) = &options.nats_nkey_file {
        let signed = sign(&read("--nats-nkey-file", file)?).ok_or_else(|| is_not("an NKey seed", file))?;
        (auth.nkey, auth.signature) = (Some(signed.0), Some(signed.1));
    }
    if let Some(file) = &options.nats_creds_file {
        let text = read("--nats-creds-file", file)?;
        let signed = jwt_and_seed(&text).and_then(|(jwt, seed)| Some((jwt, sign(seed)?.1)));
        let (jwt, signature) = signed.ok_or_else(|| is_not("a NATS credentials file", file))?;
        (auth.jwt, auth.signature) = (Some(jwt.into()), Some(signature));
    }
    Ok(auth)
}

fn read(flag: &str, path: &Path) -> Result<String, Error> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| Error::Config(format!("cannot read {flag} {}: {error}", path.display())))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}

/// The two values of a credentials file, each of which follows a line such as `-----BEGIN NATS USER JWT-----`.
/// async-nats keeps its own parser private.
fn jwt_and_seed(text: &str) -> Option<(&str, &str)> {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let mut value = || {
        lines.find(|line| line.starts_with("---") && line.contains("BEGIN"))?;
        lines.next()
    };
    Some((value()?, value()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credentials_file_reads_the_same_however_its_lines_end() {
        let file = "-----BEGIN NATS USER JWT-----\na.b.c\n------END NATS USER JWT------\n\n*** IMPORTANT ***\nKeep it.\n\n\
                    -----BEGIN USER NKEY SEED-----\nSU1\n------END USER NKEY SEED------";
        for ending in ["\n", "\r\n", " \n\n  "] {
            assert_eq!(jwt_and_seed(&file.replace('\n', ending)), Some(("a.b.c", "SU1")));
        }
        assert_eq!(jwt_and_seed(&file[..70]), None);
    }
}
