//! Runs replica sets of real `mongod` processes on loopback.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use mongodb::bson::{DateTime, Document, doc};
use mongodb::{Client, Database};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::eventually;
use crate::support::server::signal;

pub struct ReplicaSet {
    members: Vec<(u16, Child)>,
    runtime: Runtime,
    folder: TempDir,
}

impl ReplicaSet {
    pub fn of(size: usize) -> Self {
        let this = Self::launch(size, &["--replSet", "rs"]);
        let member = |(id, (port, _)): (i32, &(u16, Child))| doc! { "_id": id, "host": format!("127.0.0.1:{port}") };
        let members: Vec<_> = (0..).zip(&this.members).map(member).collect();
        // These settings shorten an election from about 12 s to about 3 s.
        let settings = doc! { "electionTimeoutMillis": 2500, "heartbeatIntervalMillis": 500 };
        let initiate =
            doc! { "replSetInitiate": { "_id": "rs", "members": members, "settings": settings } };
        eventually(|| this.ask(0, initiate.clone()).is_some());
        this.await_all_members();
        this
    }

    /// Starts a single `mongod` that is not part of a replica set.
    pub fn standalone() -> Self {
        let this = Self::launch(1, &[]);
        eventually(|| this.ask(0, doc! { "hello": 1 }).is_some());
        this
    }

    fn launch(size: usize, options: &[&str]) -> Self {
        let folder = TempDir::with_prefix("ancor-test-").unwrap();
        let free: Vec<_> = (0..size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        let ports: Vec<_> = free.into_iter().map(|it| it.local_addr().unwrap().port()).collect();
        let members =
            ports.into_iter().map(|port| (port, mongod(&folder, port, options))).collect();
        Self { members, runtime: Runtime::new().unwrap(), folder }
    }

    pub fn url(&self, database: &str) -> String {
        let hosts: Vec<_> =
            self.members.iter().map(|(port, _)| format!("127.0.0.1:{port}")).collect();
        format!("mongodb://{}/{database}", hosts.join(","))
    }

    /// Accesses a database directly, bypassing ancor.
    pub fn with<T>(
        &self,
        database: &str,
        work: impl AsyncFnOnce(Database) -> mongodb::error::Result<T>,
    ) -> T {
        let open = async {
            work(Client::with_uri_str(self.url(database)).await?.database(database)).await
        };
        self.runtime.block_on(open).unwrap()
    }

    /// Expires every lease, as if the primary's clock had moved past their deadlines.
    pub fn expire_leases(&self, database: &str) {
        self.with(database, async |it| {
            let expire = doc! { "$set": { "expires": DateTime::from_millis(0) } };
            it.collection::<Document>("leases").update_many(doc! {}, expire).await
        });
    }

    pub fn ask(&self, member: usize, command: Document) -> Option<Document> {
        let port = self.members[member].0;
        let url = format!(
            "mongodb://127.0.0.1:{port}/?directConnection=true&serverSelectionTimeoutMS=500"
        );
        let ask =
            async { Client::with_uri_str(url).await?.database("admin").run_command(command).await };
        self.runtime.block_on(ask).ok()
    }

    fn is(&self, member: usize, state: &str) -> bool {
        self.ask(member, doc! { "hello": 1 }).is_some_and(|it| it.get_bool(state).unwrap_or(false))
    }

    pub fn primary(&self) -> usize {
        let mut found = None;
        eventually(|| {
            found = (0..self.members.len()).find(|&member| self.is(member, "isWritablePrimary"));
            found.is_some()
        });
        found.unwrap()
    }

    fn await_all_members(&self) {
        let serves = |member| self.is(member, "secondary") || self.is(member, "isWritablePrimary");
        eventually(|| (0..self.members.len()).all(serves));
        self.primary();
    }

    pub fn signal(&self, member: usize, name: &str) {
        signal(&self.members[member].1, name);
    }

    /// Restarts a member that was killed.
    pub fn respawn(&mut self, member: usize) {
        let (port, process) = &mut self.members[member];
        process.wait().unwrap();
        *process = mongod(&self.folder, *port, &["--replSet", "rs"]);
        self.await_all_members();
    }
}

fn mongod(folder: &TempDir, port: u16, options: &[&str]) -> Child {
    let data = folder.path().join(port.to_string());
    fs::create_dir_all(&data).unwrap();
    Command::new("mongod")
        .args(["--bind_ip", "127.0.0.1", "--port", &port.to_string(), "--nounixsocket"])
        .args([
            "--wiredTigerCacheSizeGB",
            "0.25",
            "--setParameter",
            "diagnosticDataCollectionEnabled=false",
        ])
        .args(["--setParameter", "enableTestCommands=1"])
        .args(options)
        .arg("--dbpath")
        .arg(data)
        .stdout(Stdio::null())
        .spawn()
        .expect("mongod is not on the path; `tests/run mongodb` installs it")
}

impl Drop for ReplicaSet {
    fn drop(&mut self) {
        for (_, process) in &mut self.members {
            let _ = (process.kill(), process.wait());
        }
    }
}
