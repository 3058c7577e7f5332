//! A headless Chromium, driven through chromedriver's WebDriver API.

use std::{path::PathBuf, sync::OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use kubebus_sandbox::{Port, Sandbox, Service, eventually, http_get};
use serde_json::{Value, json};

/// WebDriver's codes for keys.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// If so, the tests that need it are ignored.
pub fn is_absent() -> bool {
    on_path("chromedriver").is_none()
}

pub struct Browser {
    http: reqwest::Client,
    session: OnceLock<String>,
    port: Port,
    _driver: Service,
}

impl Browser {
    pub async fn start(sandbox: &Sandbox) -> Self {
        kubebus_telemetry::install_crypto_provider();
        let port = Port::reserve();
        let program = on_path("chromedriver").expect("these tests need chromedriver and Chromium on PATH");
        let driver = sandbox.command(program, [format!("--port={}", port.number())]).spawn();
        eventually("chromedriver", async || http_get(&format!("http://{port}/status")).await).await;
        // Over a pipe, the browser ends when its driver is killed.
        let flags = "--headless --remote-debugging-pipe --window-size=1440,1000 --hide-scrollbars --disable-gpu --disable-dev-shm-usage \
                     --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
        let mut args = Vec::from_iter(flags.split_whitespace().map(String::from));
        args.push(format!(
            "--user-data-dir={}",
            sandbox.dir().join(format!("browser-{}", port.number())).display()
        ));
        args.extend(nix::unistd::geteuid().is_root().then(|| "--no-sandbox".into()));
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let browser = Self { http, session: OnceLock::new(), port, _driver: driver };
        let wanted = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}})).await.unwrap();
        browser.session.get_or_init(|| format!("/{}/", session["sessionId"].as_str().unwrap()));
        browser
    }

    async fn call(&self, command: &str, body: Value) -> Result<Value, String> {
        let url =
            format!("http://{}/session{}{command}", self.port, self.session.get().map_or("", String::as_str));
        let response = self.http.post(url).json(&body).send().await.unwrap();
        let is_done = response.status().is_success();
        let value = response.json::<Value>().await.unwrap()["value"].take();
        if is_done { Ok(value) } else { Err(value["message"].to_string()) }
    }

    pub async fn open(&self, url: &str) {
        self.call("url", json!({"url": url})).await.unwrap();
    }

    /// The value of an expression in the page.
    pub async fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
            .unwrap()
    }

    /// Waits until an element that `selector` matches has `part` in its text.
    pub async fn shows(&self, selector: &str, part: &str) {
        let texts =
            format!("[...document.querySelectorAll({})].map((it) => it.textContent)", json!(selector));
        eventually(&format!("{selector} to show {part}"), async || {
            let texts = self.evaluate(&texts).await;
            if texts.as_array().unwrap().iter().any(|text| text.as_str().unwrap().contains(part)) {
                Ok(())
            } else {
                Err(texts)
            }
        })
        .await;
    }

    /// Clicks the first element that an XPath finds. The page may replace it meanwhile, so that is tried again.
    pub async fn click(&self, path: &str) {
        eventually(&format!("a click on {path}"), async || {
            let found = self.call("element", json!({"using": "xpath", "value": path})).await?;
            let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.call(&format!("element/{id}/click"), json!({})).await
        })
        .await;
    }

    pub async fn press(&self, keys: &str) {
        let actions =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.call(
            "actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(actions)}]}),
        )
        .await
        .unwrap();
    }

    /// The errors in the browser's own console, such as those of a script or of the content security policy.
    pub async fn errors(&self) -> Value {
        self.call("se/log", json!({"type": "browser"})).await.unwrap()
    }

    /// Saves a screenshot in the folder that `KUBEBUS_SCREENSHOTS` names, if it is set.
    pub async fn photograph(&self, name: &str) {
        let Some(folder) = std::env::var_os("KUBEBUS_SCREENSHOTS") else { return };
        let height = self.evaluate("Math.min(document.body.scrollHeight, 1600)").await;
        let clip =
            json!({"x": 0, "y": 0, "width": self.evaluate("innerWidth").await, "height": height, "scale": 1});
        let capture =
            json!({"cmd": "Page.captureScreenshot", "params": {"clip": clip, "captureBeyondViewport": true}});
        let image = self.call("goog/cdp/execute", capture).await.unwrap();
        let png = BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap();
        std::fs::write(PathBuf::from(folder).join(format!("{name}.png")), png).unwrap();
    }
}
