//! Configures an instance by running an Ansible playbook on it, with its data as variables.

use ancor_compiler::ansible;
use ancor_compiler::blueprint::Build;
use ancor_compiler::bundle::{Bundle, File};
use ancor_compiler::emit::json_file;
use ancor_compiler::requirement::Method;
use ancor_sites::transport::quoted;
use serde_json::Value;

use super::code::{UNPACK, UNPACK_INPUT};
use super::{Configurer, PREAMBLE, Recipient};
use crate::Result;

pub(super) struct Ansible;

/// A playbook succeeds even if its `hosts` match nothing, so the recap must name the instance.
const PLAY: &str = r#"
(umask 077 && rm -f "$root/recap" && : >"$root/recap")
{
    play
    echo $? >"$root/played"
} | tee "$root/recap"
read -r status <"$root/played" && [ "$status" = 0 ] || exit "${status:-1}"
grep -q "^$ANCOR_INSTANCE  *: ok=" "$root/recap" && exit
echo "no play ran on this instance. Give one \`hosts: all\`, or its role"
exit 1
"#;

impl Configurer for Ansible {
    fn code(&self, files: &Bundle, _: &Recipient) -> Result<Bundle> {
        Ok(files.inside("ansible"))
    }

    fn data_files(&self, _: &Build, _: &Bundle, name: &str, data: &Value) -> Result<Bundle> {
        let group = ansible::group(data["ancor"]["role"].as_str().unwrap_or_default());
        let inventory = File::new(format!("[{group}]\n{name} ansible_connection=local\n"));
        let variables = File { private: true, ..json_file(&ansible::variables(data.clone())) };
        Ok(Bundle::from_iter([("inventory", inventory), ("variables.json", variables)]))
    }

    fn command(&self, build: &Build) -> Option<String> {
        Some([PREAMBLE, UNPACK, &play_function(build)?, PLAY].concat())
    }

    fn dry_run_command(&self, build: &Build) -> Option<String> {
        Some([PREAMBLE, UNPACK_INPUT, &play_function(build)?, "play --check"].concat())
    }
}

/// Defines the shell function `play`, which runs the role's playbook.
fn play_function(build: &Build) -> Option<String> {
    let Method::Ansible { playbook } = &build.method else { return None };
    let name = quoted(ansible::split(playbook).1);
    Some(format!(
        r#"export ANSIBLE_NOCOLOR=1 ANSIBLE_PYTHON_INTERPRETER=auto_silent
play() {{
    ansible-playbook "$@" --inventory "$root/inventory" --extra-vars "@$root/variables.json" "$code/ansible/"{name} 2>&1
}}
"#
    ))
}
