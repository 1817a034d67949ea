//! A real image registry that needs a login, with the images of the Compose example.
//!
//! No public image can be pulled, so these are built from Debian's packages to act like them.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::lab::inside;
use super::{CHECKOUT, Home, eventually, succeeded};

pub const PASSWORD: &str = "registry-password";
const SETTINGS: &str = r"
echo 'tester:$2b$04$8932t7QoTaaLrtxrjkJ2S.Hv.2FSn3qQTBi0Z6G.rtE3UXrLQ9OX2' >/users
printf 'version: 0.1\nstorage: { filesystem: { rootdirectory: /images } }\n' | tee /open.yaml >/private.yaml
echo 'auth: { htpasswd: { realm: tests, path: /users } }' >>/private.yaml";

const POSTGRES: &str = r#"install -d -o postgres -m 700 /var/lib/postgresql/data /run/postgresql
cat >/start <<'END'
#!/bin/sh -e
export PGDATA=/var/lib/postgresql/data
if [ ! -e $PGDATA/PG_VERSION ]; then
    echo "$POSTGRES_PASSWORD" | initdb --no-sync -U "$POSTGRES_USER" --pwfile /dev/stdin -A scram-sha-256
    echo "create database $POSTGRES_USER" | postgres --single postgres
    echo 'host all all all scram-sha-256' >>$PGDATA/pg_hba.conf
fi
exec postgres -h '*'
END
chmod +x /start"#;

/// The registry ends when this value is dropped or the test's process ends.
pub struct Registry {
    child: Child,
    container: String,
    base: String,
    pub port: u16,
}

fn docker(home: &Home, arguments: &[&str]) -> String {
    succeeded(home.program("docker").args(arguments).output().unwrap()).trim().into()
}

impl Registry {
    /// Starts a registry on loopback, and logs the home in to it.
    pub fn start(home: &mut Home) -> Self {
        let base = Command::new(format!("{CHECKOUT}/tests/labs/image")).arg("apps").output();
        let base = succeeded(base.unwrap()).trim().to_owned();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let container = format!("ancor-lab-registry-{port}");
        let script = format!("{SETTINGS}\n{} &\nexec cat", Self::serve("127.0.0.1", port, true));
        let mut run = Command::new("docker");
        run.args([
            "run",
            "-i",
            "--rm",
            "--network=host",
            "--name",
            &container,
            &base,
            "sh",
            "-c",
            &script,
        ]);
        let child = run.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        let registry = Self { child, container, base, port };
        let auth = json!({ "auth": BASE64_STANDARD.encode(format!("tester:{PASSWORD}")) });
        home.write(
            "logins/config.json",
            &json!({ "auths": { registry.address(): auth } }).to_string(),
        );
        home.set("DOCKER_CONFIG", home.path("logins").to_str().unwrap());
        registry
    }

    fn serve(address: &str, port: u16, needs_login: bool) -> String {
        let settings = if needs_login { "/private.yaml" } else { "/open.yaml" };
        format!(
            "REGISTRY_HTTP_ADDR={address}:{port} docker-registry serve {settings} >/dev/null 2>&1"
        )
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Serves the same images at another address of this machine too.
    pub fn listen_on(&self, address: &str, needs_login: bool) {
        inside(&self.container, &format!("{} &", Self::serve(address, self.port, needs_login)));
        eventually(|| TcpStream::connect((address, self.port)).is_ok());
    }

    /// Pushes an image with one static binary, `/busybox`, and these `files` of the home.
    pub fn push_scratch(&self, home: &Home, name: &str, files: &[&str], changes: &[&str]) {
        docker(home, &["cp", &format!("{}:/usr/bin/busybox", self.container), "busybox"]);
        succeeded(
            home.program("tar")
                .args(["-cf", "scratch.tar", "busybox"])
                .args(files)
                .output()
                .unwrap(),
        );
        let changes = [&[r#"ENTRYPOINT ["/busybox"]"#], changes].concat();
        self.create_and_push(home, ["import", "scratch.tar"], name, &changes);
    }

    /// Pushes the images of `ancor init compose`, and sets the variables that its file reads.
    pub fn push_example(&self, home: &mut Home) {
        let nginx = ["EXPOSE 80", r#"CMD ["nginx", "-g", "daemon off;"]"#];
        self.push(home, "nginx:1.27", "rm /etc/nginx/sites-enabled/default", &nginx);
        let postgres = [
            "EXPOSE 5432",
            "VOLUME /var/lib/postgresql/data",
            "USER postgres",
            r#"CMD ["/start"]"#,
        ];
        self.push(home, "postgres:15", POSTGRES, &postgres);
        let redis = [
            "EXPOSE 6379",
            "VOLUME /data",
            "WORKDIR /data",
            r#"CMD ["redis-server", "--protected-mode", "no"]"#,
        ];
        self.push(home, "redis:7", "mkdir /data", &redis);
        self.push_notes(home, 1);
        home.set("LIBRARY", &self.address());
        home.set("NOTES_IMAGE", &format!("{}/notes", self.address()));
    }

    /// Moves the tag `notes:1` to an image whose web tier reports this version.
    pub fn push_notes(&self, home: &Home, version: u32) {
        let script = format!(
            "cp -R /example/app /app; sed -i 's/^VERSION = 1/VERSION = {version}/' /app/web.py"
        );
        let changes =
            ["EXPOSE 8000", "WORKDIR /app", "USER nobody", r#"CMD ["python3", "web.py"]"#];
        self.push(home, "notes:1", &script, &changes);
    }

    /// Pushes the base image, as `script` and the Dockerfile instructions in `changes` alter it.
    fn push(&self, home: &Home, name: &str, script: &str, changes: &[&str]) {
        let (builder, example) = (
            format!("{}-builder", self.container),
            format!("{CHECKOUT}/compose-example:/example:ro"),
        );
        docker(
            home,
            &[
                "run",
                "--network=none",
                "--name",
                &builder,
                "-v",
                &example,
                &self.base,
                "sh",
                "-ec",
                script,
            ],
        );
        self.create_and_push(home, ["commit", &builder], name, changes);
        docker(home, &["rm", &builder]);
    }

    /// The engine keeps no copy, so ancor must pull the image.
    fn create_and_push(
        &self,
        home: &Home,
        [verb, source]: [&str; 2],
        name: &str,
        changes: &[&str],
    ) {
        let image = format!("{}/{name}", self.address());
        let changes = changes.iter().flat_map(|it| ["--change", it]);
        docker(home, &Vec::from_iter([verb].into_iter().chain(changes).chain([source, &image])));
        docker(home, &["push", "--quiet", &image]);
        docker(home, &["rmi", &image]);
    }

    /// Deletes a repository, with all its images.
    pub fn delete(&self, repository: &str) {
        inside(
            &self.container,
            &format!("rm -r /images/docker/registry/v2/repositories/{repository}"),
        );
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        self.child.wait().unwrap();
    }
}
