//! Kubeconfigs as people have them.

use std::{fs, path::PathBuf, time::Duration};

use axum::{
    Json, Router,
    routing::{get, post},
};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use kubebus_bus::Role;
use kubebus_protocol::Feed;
use kubebus_sandbox::{Certificate, Port, Sandbox};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{pipeline, tunnel::Tunnel, works};
use crate::foundation::{Consumer, config_map, config_maps, connect};
use crate::harness::Group;

pub fn add(group: Group<Sandbox>) -> Group<Sandbox> {
    group
        .shared(each_kind_of_proxy_is_used_unless_no_proxy_covers_the_server)
        .shared(a_version_1_certificate_is_named_as_the_cause)
        .shared(a_kubeconfig_that_impersonates_is_refused_beside_impersonate)
        .shared(unusable_credentials_are_named_and_never_quoted)
        .shared(an_expired_oidc_token_is_refreshed)
        .exclusive(a_list_from_afar_comes_compressed)
        .shared(a_token_file_may_end_in_a_newline_and_is_read_again)
        .shared(a_certificate_is_renewed_in_its_files)
        .shared(a_certificate_is_renewed_by_a_plugin)
        .shared(a_changed_kubeconfig_never_moves_a_service_to_another_server)
        .exclusive(a_secrets_values_stay_out_of_a_feed_of_metadata)
}

fn read(path: impl AsRef<std::path::Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The administrator's kubeconfig, after `edit` has had its cluster and its user.
fn edited(sb: &Sandbox, edit: impl FnOnce(&mut Value, &mut Value)) -> PathBuf {
    let mut file = read(sb.kubeconfig());
    let (mut cluster, mut user) = (file["clusters"][0]["cluster"].take(), file["users"][0]["user"].take());
    edit(&mut cluster, &mut user);
    (file["clusters"][0]["cluster"], file["users"][0]["user"]) = (cluster, user);
    sb.write_file("kubeconfig", &file.to_string())
}

fn with_user(sb: &Sandbox, new: Value) -> PathBuf {
    edited(sb, |_, user| *user = new)
}

/// Names the API server by an address that leads to loopback but is not written so, as proxies skip loopback.
fn from_afar(sb: &Sandbox, proxy_url: &str) -> PathBuf {
    edited(sb, |cluster, _| {
        cluster["server"] = format!("https://0.0.0.0:{}", sb.control_plane().address().port()).into();
        cluster["tls-server-name"] = "localhost".into();
        cluster["proxy-url"] = proxy_url.into();
    })
}

/// The token of a new ServiceAccount that may do anything.
async fn admin_token(sb: &Sandbox, name: &str) -> String {
    let file = sb.control_plane().service_account_kubeconfig("default", name).await;
    let account = format!("--serviceaccount=default:{name}");
    sb.kubectl(["create", "clusterrolebinding", name, "--clusterrole=cluster-admin", &account])
        .await
        .success();
    read(file)["users"][0]["user"]["token"].as_str().unwrap().into()
}

async fn each_kind_of_proxy_is_used_unless_no_proxy_covers_the_server(sb: &Sandbox) {
    let tunnel = Tunnel::start(sb.control_plane().address()).await;
    let front = sb.tls_front(tunnel.port.address(), false).await;
    let [http, socks] =
        ["http://me:p%40ss", "socks5://"].map(|start| format!("{start}@{}", tunnel.port).replace("/@", "/"));
    let login = BASE64_STANDARD.encode("me:p@ss");
    for (proxy_url, https_proxy, no_proxy, request) in [
        ("", &*http, "example.com,0.0.0.0/8,", None),
        ("", &http, "example.com", Some(&*login)),
        (&*http, "", "*", Some(&login)),
        (&socks, "", "", Some("SOCKS")),
        (&front.url(), "", "", Some("CONNECT 0.0.0.0:")),
    ] {
        let watcher = sb.kubebus(["watcher", "--cluster=proxied"]).kubeconfig(from_afar(sb, proxy_url));
        watcher.env("HTTPS_PROXY", https_proxy).env("NO_PROXY", no_proxy).start().await.terminate().await;
        let requests = std::mem::take(&mut tunnel.seen.lock().requests);
        let is_right =
            request.map_or(requests.is_empty(), |part| requests.iter().any(|it| it.contains(part)));
        assert!(is_right, "{proxy_url} {https_proxy} {no_proxy}: {requests:?}");
    }
}

async fn a_list_from_afar_comes_compressed(sb: &mut Sandbox) {
    const SIZE: usize = 900_000;
    sb.api().create_namespace("far").await;
    sb.api().create(config_map("far", "large", json!({"text": "a".repeat(SIZE)}))).await;
    let tunnel = Tunnel::start(sb.control_plane().address()).await;
    let kubeconfig = from_afar(sb, &format!("http://{}", tunnel.port));
    let watcher = sb.kubebus(["watcher"]).kubeconfig(kubeconfig).start().await;
    let consumer = Consumer::start(&connect(&sb.nats_url(), "far", Role::Worker).await, config_maps("far"));
    consumer.holds(&["large"]).await;
    sb.api().create(config_map("far", "later", Value::Null)).await;
    consumer.holds(&["large", "later"]).await;
    assert_eq!(consumer.body("large")["data"]["text"].as_str().unwrap().len(), SIZE);
    assert!(tunnel.seen.lock().downloaded < SIZE / 2);
    watcher.terminate().await;
}

async fn a_token_file_may_end_in_a_newline_and_is_read_again(sb: &Sandbox) {
    let token = sb.write_file("token", &(admin_token(sb, "first").await + "\n"));
    let up = pipeline(sb, "token").kubeconfig(with_user(sb, json!({"tokenFile": token}))).start().await;
    fs::write(&token, format!("\u{feff}{}\r\n", admin_token(sb, "second").await)).unwrap();
    sb.api().delete("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "first").await;
    works(sb, &up).await;
}

fn admin_certificate(sb: &Sandbox, seconds: u64) -> Certificate {
    sb.expiring_certificate("admin", "system:masters", Duration::from_secs(seconds))
}

/// Starts with a certificate that soon expires, and gives a new one once it has. `install` gives the user.
async fn outlives_its_certificate(sb: &Sandbox, name: &str, install: impl Fn(Certificate) -> Value) {
    let up = pipeline(sb, name).kubeconfig(with_user(sb, install(admin_certificate(sb, 8)))).spawn();
    up.logged("answered 401: Unauthorized; renew the credentials").await;
    install(admin_certificate(sb, 3600));
    works(sb, &up).await;
}

async fn a_certificate_is_renewed_in_its_files(sb: &Sandbox) {
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| sb.write_file(name, ""));
    let install = |new: Certificate| {
        fs::copy(new.cert, &cert).and_then(|_| fs::copy(new.key, &key)).unwrap();
        json!({"client-certificate": cert, "client-key": key})
    };
    outlives_its_certificate(sb, "files", install).await;
}

async fn a_certificate_is_renewed_by_a_plugin(sb: &Sandbox) {
    const VERSION: &str = "client.authentication.k8s.io/v1";
    let answer = sb.write_file("credential.json", "");
    let install = |new: Certificate| {
        let [cert, key] = [new.cert, new.key].map(|path| fs::read_to_string(path).unwrap());
        let status = json!({"clientCertificateData": cert, "clientKeyData": key});
        fs::write(
            &answer,
            json!({"apiVersion": VERSION, "kind": "ExecCredential", "status": status}).to_string(),
        )
        .unwrap();
        json!({"exec": {"apiVersion": VERSION, "command": "cat", "args": [answer], "interactiveMode": "Never"}})
    };
    outlives_its_certificate(sb, "plugin", install).await;
}

async fn an_expired_oidc_token_is_refreshed(sb: &Sandbox) {
    let port = Port::reserve();
    let issuer = sb.tls_front(port.address(), false).await;
    let discovery = json!({"token_endpoint": format!("{}/token", issuer.url())});
    // A ServiceAccount's token is a JWT that the API server takes without being told of an issuer.
    let refreshed = json!({"id_token": admin_token(sb, "oidc").await});
    let routes = Router::new()
        .route("/.well-known/openid-configuration", get(Json(discovery)))
        .route("/token", post(Json(refreshed)));
    let listener = tokio::net::TcpListener::bind(port.address()).await.unwrap();
    let _serving = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future()));
    let config = json!({
        "id-token": format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp": 1}"#)),
        "refresh-token": "r", "client-id": "c", "client-secret": "s", "idp-issuer-url": issuer.url(),
    });
    let kubeconfig = with_user(sb, json!({"auth-provider": {"name": "oidc", "config": config}}));
    works(sb, &pipeline(sb, "oidc").kubeconfig(kubeconfig).env("SSL_CERT_FILE", sb.ca_file()).spawn()).await;
}

async fn a_changed_kubeconfig_never_moves_a_service_to_another_server(sb: &Sandbox) {
    let kubeconfig = edited(sb, |_, _| {});
    let up = pipeline(sb, "stay").kubeconfig(&kubeconfig).start().await;
    let elsewhere = Port::reserve();
    fs::copy(edited(sb, |cluster, _| cluster["server"] = format!("https://{elsewhere}").into()), kubeconfig)
        .unwrap();
    up.logged("the kubeconfig now names another server").await;
    works(sb, &up).await;
}

async fn a_version_1_certificate_is_named_as_the_cause(sb: &Sandbox) {
    let Certificate { cert, key } = sb.certificate("old");
    let pem = fs::read_to_string(cert).unwrap();
    let mut der =
        BASE64_STANDARD.decode(String::from_iter(pem.lines().filter(|line| !line.starts_with('-')))).unwrap();
    let version = der.windows(5).position(|bytes| bytes == [0xa0, 3, 2, 1, 2]).unwrap() + 4;
    der[version] = 0;
    let pem =
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der));
    let user = json!({"client-certificate": sb.write_file("old.pem", &pem), "client-key": key});
    let output = sb.kubebus(["watcher"]).kubeconfig(with_user(sb, user)).output().await;
    assert!(output.code == Some(1) && output.stderr.contains("X.509 version 1"), "{output:?}");
}

async fn unusable_credentials_are_named_and_never_quoted(sb: &Sandbox) {
    let plugin = |script: &str| {
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script], "interactiveMode": "Never"});
        with_user(sb, json!({"exec": exec}))
    };
    for (kubeconfig, cause) in [
        (
            sb.write_file("kubeconfig", "users:\n- user:\n    token: sesame\n   name: [\n"),
            "a mistake at line 4",
        ),
        (with_user(sb, json!({"tokenFile": sb.write_file("token", "sesame\nsesame")})), "must hold one line"),
        (plugin("echo sesame; echo log in first >&2; exit 3"), "log in first"),
        (plugin("echo '[sesame'"), "printed no ExecCredential"),
    ] {
        let output = sb.kubebus(["watcher"]).kubeconfig(kubeconfig).output().await;
        assert!(
            output.code == Some(1) && output.stderr.contains(cause) && !output.stderr.contains("sesame"),
            "{output:?}"
        );
    }
}

async fn a_kubeconfig_that_impersonates_is_refused_beside_impersonate(sb: &Sandbox) {
    let kubeconfig =
        edited(sb, |_, user| (user["as"], user["as-groups"]) = ("root".into(), json!(["system:masters"])));
    let writer = || sb.kubebus(["writer", "--cluster=twice"]).kubeconfig(&kubeconfig);
    let output = writer().arg("--impersonate").output().await;
    assert!(output.code == Some(1) && output.stderr.contains("`as-groups`"), "{output:?}");
    writer().start().await.terminate().await;
}

async fn a_secrets_values_stay_out_of_a_feed_of_metadata(sb: &mut Sandbox) {
    sb.api().create_namespace("vault").await;
    let apply = async |name: &str| {
        let metadata = json!({"namespace": "vault", "name": name, "annotations": {"team": "a"}});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"word": "sesame"}});
        let file = sb.write_file("secret.json", &secret.to_string());
        sb.kubectl(["apply", "--filename", file.to_str().unwrap()]).await.success();
    };
    apply("listed").await;
    let watcher = sb.kubebus(["watcher", "--allow-kinds=Secret"]).start().await;
    let feed = Feed::new("v1", "Secret").namespace("vault").metadata_only();
    let consumer = Consumer::start(&connect(&sb.nats_url(), "vault", Role::Worker).await, feed);
    consumer.holds(&["listed"]).await;
    apply("watched").await;
    sb.api().delete("v1", "Secret", "vault/listed").await;
    consumer.holds(&["watched"]).await;
    for change in &consumer.seen.lock().changes {
        assert!(
            !String::from_utf8_lossy(&change.body).contains("sesame"),
            "{:?} of {}",
            change.op,
            change.name
        );
    }
    assert_eq!(consumer.body("watched")["metadata"]["annotations"], json!({"team": "a"}));
    watcher.terminate().await;
}
