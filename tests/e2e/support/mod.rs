pub mod conformance;
pub mod help;
pub mod kills;
pub mod lab;
pub mod load;
pub mod provided;
pub mod registry;
pub mod rig;
pub mod scenarios;
pub mod server;
pub mod services;
pub mod supervised;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const ANCOR: &str = env!("CARGO_BIN_EXE_ancor");
pub const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// A scratch folder with its own `ANCOR_HOME`. Dropping it removes what was deployed.
pub struct Home {
    folder: TempDir,
    variables: Vec<(String, String)>,
    binary: String,
    owns_its_instances: bool,
}

impl Home {
    pub fn new() -> Self {
        let folder = TempDir::with_prefix("ancor-test-").unwrap();
        Self { folder, variables: Vec::new(), binary: ANCOR.into(), owns_its_instances: true }
    }

    /// Creates a home for state whose instances ran elsewhere. Dropping the home does not try to
    /// remove them.
    pub fn for_foreign_state() -> Self {
        let mut home = Self::new();
        home.owns_its_instances = false;
        home
    }

    /// Sets an environment variable for the programs that this home runs.
    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.push((name.into(), value.into()));
    }

    /// Makes this home run a different `ancor` binary from now on.
    pub fn use_binary(&mut self, path: &str) {
        self.binary = path.into();
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub fn write(&self, relative: &str, text: &str) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap_or_default()
    }

    /// Builds a command that runs in the scratch folder. Hooks on `local` see that folder as
    /// `$HOME`.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path()).stdin(Stdio::null());
        // Inherited variables might name the store, server, clouds or proxy of whoever runs the
        // tests.
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if ["ANCOR_", "OS_", "AWS_", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"]
                .iter()
                .any(|it| upper.starts_with(it))
            {
                command.env_remove(name);
            }
        }
        // Remove the library folders that Cargo adds, or every process of every hook would search
        // them.
        if let Some(folders) = std::env::var_os("LD_LIBRARY_PATH") {
            let build = Path::new(ANCOR).parent().unwrap();
            let is_cargos =
                |it: &PathBuf| it.starts_with(build) || it.iter().any(|part| part == "toolchains");
            let others = std::env::split_paths(&folders).filter(|it| !is_cargos(it));
            command.env("LD_LIBRARY_PATH", std::env::join_paths(others).unwrap());
        }
        // The C locale makes results independent of the user's locale, and takes no time to load.
        command.env_remove("LC_ALL").env("LANG", "C");
        command.env("ANCOR_HOME", self.path("home")).env("HOME", self.folder.path());
        command
            .env("AWS_CONFIG_FILE", self.path("aws"))
            .env("AWS_SHARED_CREDENTIALS_FILE", self.path("aws-keys"));
        // The test clouds fail only when a test injects a fault, so a longer backoff would not
        // help.
        command.env("ANCOR_MAX_BACKOFF", "500ms");
        // Results must not depend on whether the machine has Puppet. A test that needs it says so.
        command.env("ANCOR_PUPPET", "off");
        command.env("AWS_EC2_METADATA_DISABLED", "true").envs(self.variables.iter().cloned());
        command
    }

    /// Builds an `ancor` command whose arguments are the words of `line`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(&self.binary);
        command.args(line.split_whitespace());
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        succeeded(self.command(line).output().unwrap())
    }

    /// The standard error of a command that must exit with 1.
    #[track_caller]
    pub fn fails(&self, line: &str) -> String {
        failed(self.command(line).output().unwrap())
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        self.json(&format!("{what} list")).as_array().unwrap().clone()
    }

    pub fn up(&self, spec: &str) -> Value {
        self.write("spec.yaml", spec);
        self.json("up spec.yaml --yes")
    }

    pub fn instances(&self, role: &str) -> Vec<Instance> {
        // Asking the instances for their restarts would slow every test down.
        let option = if self.binary == ANCOR { "--no-refresh" } else { "" };
        let listed = self.json(&format!("instance list --role {role} {option}"));
        listed.as_array().unwrap().iter().cloned().map(Instance).collect()
    }

    /// Runs a shell line on an instance.
    pub fn exec(&self, instance: &Instance, line: &str) -> Output {
        self.command(&format!("instance exec {} -- sh -c", instance.name()))
            .arg(line)
            .output()
            .unwrap()
    }

    /// How many times each instance has been configured, according to the instance's own record.
    pub fn configures(&self) -> BTreeMap<String, usize> {
        let count =
            |name: &str| self.ok(&format!("instance logs {name}")).matches("] configure (").count();
        let instances = self.list("instance").into_iter().map(Instance);
        instances.map(|it| (it.name().to_owned(), count(it.name()))).collect()
    }

    pub fn has_only_its_store(&self) -> bool {
        let mut names = fs::read_dir(self.path("home")).unwrap().map(|it| it.unwrap().file_name());
        names.all(|name| name.to_str().unwrap().starts_with("state.db"))
    }

    /// Returns the kind and subject of each drift finding.
    #[track_caller]
    pub fn drift(&self) -> Vec<String> {
        let output = self.command("--json environment drift").output().unwrap();
        let found: Vec<Value> =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        assert_eq!(output.status.code(), Some(if found.is_empty() { 0 } else { 3 }));
        found
            .iter()
            .map(|it| {
                format!("{} {}", it["kind"].as_str().unwrap(), it["subject"].as_str().unwrap())
            })
            .collect()
    }

    /// Returns the id of a relay process that serves one of the environment's public addresses.
    pub fn relay(&self) -> String {
        let is_its_relay = |it: &fs::DirEntry| {
            fs::read_to_string(it.path().join("cmdline")).is_ok_and(|it| it.contains("\0relay\0"))
                && fs::read_link(it.path().join("cwd"))
                    .is_ok_and(|it| it.starts_with(self.path("")))
        };
        let relay = fs::read_dir("/proc").unwrap().flatten().find(is_its_relay).unwrap();
        relay.file_name().into_string().unwrap()
    }

    /// The first public endpoint, as `address:port`.
    pub fn endpoint(&self) -> String {
        let shown = self.json("environment show");
        shown["endpoints"][0]["url"].as_str().unwrap().split('/').nth(2).unwrap().into()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        // Skip the cleanup for a home that has neither a store nor an ancor.yaml that could name
        // one.
        if !self.owns_its_instances || !self.path("home").exists() {
            return;
        }
        let option = if self.binary == ANCOR { "--no-backup" } else { "" };
        let listed = self.command("--json environment list").output().unwrap();
        for environment in serde_json::from_slice::<Vec<Value>>(&listed.stdout).unwrap_or_default()
        {
            let name = environment["slug"].as_str().unwrap();
            self.command(&format!("environment remove {name} --yes --force")).output().unwrap();
            let left = self.command(&format!("--json -e {name} volume list")).output().unwrap();
            for volume in serde_json::from_slice::<Vec<Value>>(&left.stdout).unwrap_or_default() {
                self.command(&format!(
                    "-e {name} volume purge {} --yes {option}",
                    volume["name"].as_str().unwrap()
                ))
                .output()
                .unwrap();
            }
        }
    }
}

/// A row of the output of `instance list`.
#[derive(Clone, Debug, PartialEq)]
pub struct Instance(pub Value);

impl Instance {
    pub fn name(&self) -> &str {
        self.0["name"].as_str().unwrap()
    }

    pub fn address(&self, channel: &str) -> String {
        format!("{}:{}", self.0["ip_address"].as_str().unwrap(), self.0["exports"][channel]["port"])
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
    stdout
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// The longest that a test waits for anything. The deadline exists only to end a hung test, and is
/// long enough for a dozen Puppet runs on a slow machine.
pub const DEADLINE: Duration = Duration::from_secs(900);

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "it never held");
        // Most polls start a process, which takes CPU time from the work being awaited.
        let pause = began.elapsed() / 20;
        std::thread::sleep(pause.clamp(Duration::from_millis(20), Duration::from_secs(1)));
    }
}

/// Helps to test a timeout when a hook must make some progress before it is killed. Calls `attempt`
/// with 1s, 2s, 4s and so on, until `attempt` reports that the hook got far enough.
#[track_caller]
pub fn with_doubling_timeout(mut attempt: impl FnMut(&str) -> bool) {
    let mut timeouts = (0..8).map(|doublings| format!("{}s", 1 << doublings));
    assert!(timeouts.any(|timeout| attempt(&timeout)), "no timeout was long enough");
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Whether a process exists and is not a zombie.
#[track_caller]
pub fn is_alive(pid: &str) -> bool {
    let pid: u32 = pid.trim().parse().unwrap_or_else(|_| panic!("{pid:?} is no process id"));
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

/// The standard error of a command that has exited with 1.
#[track_caller]
pub fn failed(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}
