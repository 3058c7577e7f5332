//! The sandbox's certificate authority. Keys are P-256: RSA would cost the servers seconds of CPU.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};

use crate::site::Site;

/// The PEM files of a certificate that is good for a client, and for a server on `127.0.0.1` or `localhost`.
#[derive(Clone, Debug)]
pub struct Certificate {
    /// The certificate.
    pub cert: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

#[allow(deprecated, reason = "ring is the provider that the rest of the program links")]
pub(crate) fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    file: PathBuf,
}

impl Authority {
    pub(crate) fn new(site: &Site) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name = subject("kubebus sandbox", None);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign];
        let key = new_key();
        let file = site.write("ca.pem", &params.self_signed(&key).expect("sign the authority").pem());
        Self { issuer: Issuer::new(params, key), file }
    }

    pub(crate) fn file(&self) -> &Path {
        &self.file
    }

    pub(crate) fn issue(&self, site: &Site, name: &str, group: Option<&str>) -> Certificate {
        self.issue_for(Duration::from_secs(365 * 24 * 60 * 60), site, name, group)
    }

    pub(crate) fn issue_for(
        &self,
        lifetime: Duration,
        site: &Site,
        name: &str,
        group: Option<&str>,
    ) -> Certificate {
        let mut params =
            CertificateParams::new(["127.0.0.1".into(), "localhost".into()]).expect("host names");
        params.distinguished_name = subject(name, group);
        params.not_after = (SystemTime::now() + lifetime).into();
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key();
        let cert = params.signed_by(&key, &self.issuer).expect("sign a certificate");
        Certificate {
            cert: site.write("cert.pem", &cert.pem()),
            key: site.write("key.pem", &key.serialize_pem()),
        }
    }
}

pub(crate) fn new_key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}

fn subject(name: &str, group: Option<&str>) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    if let Some(group) = group {
        subject.push(DnType::OrganizationName, group);
    }
    subject
}
