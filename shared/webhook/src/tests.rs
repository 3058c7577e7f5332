use std::net::SocketAddr;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// Labels pods; refuses to validate, as the namespace says.
struct Scripted;

impl Admission for Scripted {
    const MUTATE_PATH: &str = "/mutate-pod";
    const VALIDATE_PATH: &str = "/validate-persistentpodstate";

    async fn mutate(&self, request: &Request) -> Result<Option<Value>, Refusal> {
        Ok((request.namespace == "pinned").then(|| json!({"a/b": 1})))
    }

    async fn validate(&self, request: &Request) -> Result<(), Refusal> {
        match request.namespace.as_str() {
            "invalid" => Err(Refusal::Invalid("wrong".into())),
            _ => Err(Refusal::Unknown("later".into())),
        }
    }
}

struct Files(TempDir);

impl Files {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a new certificate, and returns it with the key that belongs beside it.
    fn issue(&self) -> (CertificateDer<'static>, String) {
        let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        std::fs::write(self.path("tls.crt"), issued.cert.pem()).unwrap();
        (issued.cert.der().clone(), issued.signing_key.serialize_pem())
    }

    fn write_key(&self, key: &str) {
        std::fs::write(self.path("tls.key"), key).unwrap();
    }

    async fn load(&self) -> Result<Certificate, String> {
        Certificate::load(&self.path("tls.crt"), &self.path("tls.key"))
            .await
            .map_err(|error| error.to_string())
    }
}

struct Server {
    files: Files,
    address: SocketAddr,
    trusted: CertificateDer<'static>,
}

impl Server {
    async fn start() -> Self {
        let files = Files(tempfile::tempdir().unwrap());
        let (trusted, key) = files.issue();
        files.write_key(&key);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, files.load().await.unwrap(), Scripted, CancellationToken::new()));
        Self { files, address, trusted }
    }

    async fn post(&self, path: &str, body: &str) -> std::io::Result<(u16, Value)> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.trusted.clone()).unwrap();
        #[allow(deprecated, reason = "ring is the provider that the rest of the binary links")]
        let builder =
            rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config.with_no_client_auth()));
        let stream = TcpStream::connect(self.address).await?;
        let mut stream = connector.connect("localhost".try_into().unwrap(), stream).await?;
        let head =
            format!("POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
        stream.write_all((head + body).as_bytes()).await?;
        stream.flush().await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        let body: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        assert_eq!(body["kind"], "AdmissionReview");
        Ok((reply[9..12].parse().unwrap(), body["response"].clone()))
    }
}

fn review_in(namespace: &str) -> String {
    json!({"request": {"uid": "u1", "operation": "CREATE", "namespace": namespace, "object": {}}}).to_string()
}

#[tokio::test]
async fn a_changed_pod_is_answered_with_a_json_patch() {
    let server = Server::start().await;
    let (code, response) = server.post("/mutate-pod?timeout=10s", &review_in("pinned")).await.unwrap();
    assert_eq!((code, &response["uid"], &response["patchType"]), (200, &json!("u1"), &json!("JSONPatch")));
    let patch = BASE64_STANDARD.decode(response["patch"].as_str().unwrap()).unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&patch).unwrap(),
        json!([{"op": "add", "path": "/a~1b", "value": 1}])
    );
    let unchanged = server.post("/mutate-pod", &review_in("other")).await.unwrap();
    assert_eq!(unchanged, (200, json!({"uid": "u1", "allowed": true})));
}

#[tokio::test]
async fn a_refusal_tells_invalid_from_unknown() {
    let server = Server::start().await;
    for (namespace, code, message) in [("invalid", 400, "wrong"), ("unknown", 503, "later")] {
        let response = json!({"uid": "u1", "allowed": false, "status": {"code": code, "message": message}});
        let answer = server.post("/validate-persistentpodstate", &review_in(namespace)).await.unwrap();
        assert_eq!(answer, (200, response));
    }
}

#[tokio::test]
async fn malformed_and_oversized_requests_are_refused_with_the_cause() {
    let server = Server::start().await;
    for (body, code, cause) in [
        ("", 400, "not an AdmissionReview"),
        ("{}", 400, "missing field `request`"),
        (r#"{"request": {"operation": "CREATE"}}"#, 400, "missing field `uid`"),
        (&format!(r#"{{"request": {{"object": {}"#, "[".repeat(10_000)), 400, "recursion limit"),
        (&" ".repeat(review::MAX_BODY_BYTES + 1), 413, "larger than 7340032 bytes"),
    ] {
        let (status, response) = server.post("/mutate-pod", body).await.unwrap();
        assert_eq!((status, &response["allowed"]), (code, &json!(false)));
        assert!(response["status"]["message"].as_str().unwrap().contains(cause), "{response}");
    }
}

#[tokio::test]
async fn a_rotated_certificate_is_served_once_its_key_is_there_too() {
    let mut server = Server::start().await;
    let (rotated, key) = server.files.issue();
    server.post("/mutate-pod", &review_in("a")).await.expect("half a rotation keeps the old certificate");
    server.files.write_key(&key);
    server.post("/mutate-pod", &review_in("a")).await.expect_err("the old certificate is gone");
    server.trusted = rotated;
    server.post("/mutate-pod", &review_in("a")).await.expect("the new certificate is served");
}

#[tokio::test]
async fn a_silent_client_holds_up_nobody() {
    let server = Server::start().await;
    let _silent = TcpStream::connect(server.address).await.unwrap();
    assert_eq!(server.post("/mutate-pod", &review_in("a")).await.unwrap().0, 200);
}

#[tokio::test]
async fn unusable_files_are_named_at_start() {
    let files = Files(tempfile::tempdir().unwrap());
    let failure = async || files.load().await.err().unwrap();
    assert!(failure().await.contains("tls.crt: No such file"));
    let (_, first_key) = files.issue();
    files.write_key("not a key");
    assert!(failure().await.contains("tls.key holds no PEM private key"));
    files.issue();
    files.write_key(&first_key);
    assert!(failure().await.starts_with("cannot serve the certificate"));
    std::fs::write(files.path("tls.crt"), "").unwrap();
    assert!(failure().await.contains("tls.crt holds no PEM certificate"));
}
