//! Drives headless Chromium through chromedriver. The browser cannot resolve host names, and
//! reaches only loopback addresses.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::support::DEADLINE;
use crate::support::server::Api;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

/// A script that finds usability problems on any page.
const AUDIT: &str = include_str!("audit.js");

pub struct Browser {
    driver: Child,
    http: Client,
    session: String,
    pub base: String,
}

impl Browser {
    pub fn new(base: &str) -> Self {
        let driver = Command::new("chromedriver")
            .arg("--port=0")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn();
        let mut driver = driver.expect("`tests/run browser` installs it");
        let mut lines = BufReader::new(driver.stdout.take().unwrap()).lines().map_while(Result::ok);
        let port = lines.find_map(|it| {
            Some(it.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
        });
        std::thread::spawn(|| lines.count());
        let http =
            Client::builder().no_proxy().tls_certs_only([]).timeout(DEADLINE).build().unwrap();
        let session = format!("http://127.0.0.1:{}/session", port.unwrap());
        let mut this = Self { driver, http, session, base: base.into() };
        let args = [
            "--headless=new",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
            "--window-size=1280,900",
        ];
        let wanted = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "ALL" } });
        let made = this.call("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        this.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        this
    }

    /// Signs in using only the keyboard.
    pub fn signed_in(api: &Api) -> Self {
        let this = Self::new(&api.url);
        this.open("/");
        this.fill("#token", api.token.as_ref().unwrap());
        this.keys(ENTER);
        this.sees("Sign out");
        this
    }

    fn attempt(&self, path: &str, body: Value) -> Result<Value, Value> {
        let mut answer: Value = self
            .http
            .post(format!("{}{path}", self.session))
            .json(&body)
            .send()
            .unwrap()
            .json()
            .unwrap();
        let value = answer["value"].take();
        if value.get("stacktrace").is_some() { Err(value["message"].clone()) } else { Ok(value) }
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        self.attempt(path, body).unwrap()
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.call("/goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }

    /// Opens a path on the server or a full URL.
    pub fn open(&self, path: &str) {
        let base = if path.starts_with('/') { self.base.as_str() } else { "" };
        self.call("/url", json!({ "url": format!("{base}{path}") }));
    }

    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn path(&self) -> String {
        self.eval("location.pathname").as_str().unwrap().into()
    }

    pub fn text(&self) -> String {
        self.eval("document.body.innerText").as_str().unwrap().into()
    }

    #[track_caller]
    pub fn waits(&self, condition: &str) {
        let (began, script) = (
            Instant::now(),
            json!({ "script": format!("return Boolean({condition})"), "args": [] }),
        );
        while self.attempt("/execute/sync", script.clone()) != Ok(json!(true)) {
            assert!(
                began.elapsed() < DEADLINE,
                "never {condition} at {}:\n{}",
                self.path(),
                self.text()
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    pub fn sees(&self, text: &str) {
        self.waits(&format!(
            "document.readyState == 'complete' && document.body.innerText.includes({})",
            json!(text)
        ));
    }

    #[track_caller]
    pub fn has(&self, selector: &str) {
        self.waits(&format!("document.querySelector({})", json!(selector)));
    }

    #[track_caller]
    fn find(&self, using: &str, value: &str) -> String {
        let found = self.call("/element", json!({ "using": using, "value": value }));
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    /// Clicks the first link, button, label or summary that has this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.sees(text);
        let path = format!(
            "//*[self::a or self::button or self::label or self::summary][normalize-space()='{text}']"
        );
        self.call(&format!("{}/click", self.find("xpath", &path)), json!({}));
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.has(selector);
        let element = self.find("css selector", selector);
        self.call(&format!("{element}/clear"), json!({}));
        self.call(&format!("{element}/value"), json!({ "text": text }));
    }

    /// Types text into the element that has the focus.
    pub fn keys(&self, text: &str) {
        let strokes = text
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|it| json!({ "type": it, "value": key })));
        self.call("/actions", json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes) }] }));
    }

    /// Presses Tab until the element with this text has the focus, and then presses Enter.
    #[track_caller]
    pub fn press(&self, text: &str) {
        self.sees(text);
        let is_reached = (0..80).any(|_| {
            self.keys(TAB);
            self.eval("document.activeElement.textContent.trim()") == text
        });
        assert!(is_reached, "no Tab reaches {text:?}");
        self.keys(ENTER);
    }

    /// Returns the console messages since the previous call.
    pub fn console(&self) -> Vec<String> {
        let entries = self.call("/se/log", json!({ "type": "browser" }));
        entries
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["message"].as_str().unwrap().into())
            .collect()
    }

    /// Asserts that the console is empty and that the page has no flaws, both in a narrow, dark
    /// window and in a wide, light one. If `ANCOR_SCREENSHOTS` names a folder, a screenshot of each
    /// is saved there.
    #[track_caller]
    pub fn audit(&self, name: &str) {
        self.waits("document.readyState == 'complete'");
        for (width, scheme) in [(360, "dark"), (1280, "light")] {
            let screen =
                json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
            self.devtools("Emulation.setDeviceMetricsOverride", screen);
            self.devtools(
                "Emulation.setEmulatedMedia",
                json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
            );
            if let Some(folder) = std::env::var_os("ANCOR_SCREENSHOTS") {
                let height = self.eval("Math.min(document.body.scrollHeight, 2400)");
                let clip = json!({ "x": 0, "y": 0, "width": width, "height": height, "scale": 1 });
                let picture = self.devtools(
                    "Page.captureScreenshot",
                    json!({ "captureBeyondViewport": true, "clip": clip }),
                );
                let path = std::path::Path::new(&folder).join(format!("{name}-{scheme}.png"));
                std::fs::write(
                    path,
                    BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap(),
                )
                .unwrap();
            }
            assert_eq!(self.flaws(), json!([]), "{name}, {width} wide and {scheme}");
        }
        assert_eq!(self.console(), [""; 0], "{name}");
    }

    pub fn flaws(&self) -> Value {
        self.call("/execute/sync", json!({ "script": AUDIT, "args": [] }))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = (self.http.delete(&self.session).send(), self.driver.kill(), self.driver.wait());
    }
}
