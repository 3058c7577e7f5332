//! NATS credentials that are replaced while a service runs.

use std::{fs, path::Path};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use kubebus_sandbox::{Sandbox, Service};
use nkeys::KeyPair;
use serde_json::{Value, json};

use super::nats_setups::{Server, jetstream};
use super::{pipeline, works};
use crate::harness::Group;

pub fn add(group: Group<Sandbox>) -> Group<Sandbox> {
    group.shared(a_new_password_is_used).shared(a_new_nkey_is_used).shared(a_new_credentials_file_is_used)
}

/// Waits until the server refuses the old credential, and then writes the new one.
async fn recovers_with(sb: &Sandbox, up: &Service, file: &Path, credential: &str) {
    up.logged("cannot connect again (authorization violation)").await;
    fs::write(file, credential).unwrap();
    works(sb, up).await;
}

async fn a_new_password_is_used(sb: &Sandbox) {
    let store = jetstream(sb, "");
    let config = |password: &str| format!("{store}authorization {{ user: me, password: {password} }}");
    let server = Server::start(sb, &config("old")).await;
    let file = sb.write_file("password", "old\n");
    let up =
        server.serve(pipeline(sb, "password")).arg("--nats-user=me").env("KUBEBUS_NATS_PASSWORD_FILE", &file);
    let up = up.start().await;
    server.reload(&config("new"));
    recovers_with(sb, &up, &file, "new\r\n").await;
}

async fn a_new_nkey_is_used(sb: &Sandbox) {
    let store = jetstream(sb, "");
    let config =
        |key: &KeyPair| format!("{store}authorization {{ users: [{{nkey: {}}}] }}", key.public_key());
    let [old, new] = [(); 2].map(|()| KeyPair::new_user());
    let server = Server::start(sb, &config(&old)).await;
    let file = sb.write_file("seed", &old.seed().unwrap());
    let up = server.serve(pipeline(sb, "nkey")).env("KUBEBUS_NATS_NKEY_FILE", &file).start().await;
    server.reload(&config(&new));
    recovers_with(sb, &up, &file, &new.seed().unwrap()).await;
}

/// A JWT of NATS's that lasts so many seconds.
fn jwt(issuer: &KeyPair, subject: &KeyPair, seconds: i64, mut nats: Value) -> String {
    nats["version"] = 2.into();
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({"iss": issuer.public_key(), "sub": subject.public_key(), "iat": now, "exp": now + seconds, "nats": nats});
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

async fn a_new_credentials_file_is_used(sb: &Sandbox) {
    let (operator, system, account) =
        (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_account());
    let unlimited = [
        "subs",
        "data",
        "payload",
        "conn",
        "imports",
        "exports",
        "mem_storage",
        "disk_storage",
        "streams",
        "consumer",
    ];
    let limits = |count| Value::from_iter(unlimited.iter().take(count).map(|name| (*name, -1)));
    let preloaded = [(&system, limits(6)), (&account, limits(10))].map(|(key, limits)| {
        format!(
            "{}: \"{}\"",
            key.public_key(),
            jwt(&operator, key, 3600, json!({"type": "account", "limits": limits}))
        )
    });
    let config = format!(
        "{}operator: \"{}\"\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {} }}",
        jetstream(sb, ""),
        jwt(&operator, &operator, 3600, json!({"type": "operator"})),
        system.public_key(),
        preloaded.join(", "),
    );
    let server = Server::start(sb, &config).await;
    let credentials = |seconds| {
        let user = KeyPair::new_user();
        let token =
            jwt(&account, &user, seconds, json!({"type": "user", "subs": -1, "data": -1, "payload": -1}));
        let block = |name, value| format!("-----BEGIN {name}-----\n{value}\n------END {name}------\n\n");
        block("NATS USER JWT", token) + &block("USER NKEY SEED", user.seed().unwrap())
    };
    let file = sb.write_file("user.creds", &credentials(20));
    let up = server.serve(pipeline(sb, "creds")).env("KUBEBUS_NATS_CREDS_FILE", &file).spawn();
    recovers_with(sb, &up, &file, &credentials(3600)).await;
}
