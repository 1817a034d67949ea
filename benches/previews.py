"""A preview of Puppet catalogs, beside `puppet apply` of one of those catalogs."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from contenders import Ancor
from measure import header, measure, median, row
from systems import PORT
from tools import Tools, from_debian

ROLES, MEMBERS, FILES = 20, 50, 30

BASE = """class base (String $motto = 'MOTTO') {
  Integer[1, FILES].each |$n| {
    file { "FOLDER/file-${n}": content => epp('base/file.epp', { 'n' => $n, 'motto' => $motto }) }
    ~> Exec['reload']
  }
  exec { 'reload': command => '/bin/true', refreshonly => true }
}"""

ROLE = """class role::NAME::default {
  include base
  $addresses = lookup('imports').values.map |$role| { $role.values.map |$it| { $it['ip_address'] } }
  file { 'FOLDER/members': content => $addresses.flatten.join("\\n") }
}"""


def write_environment(folder: Path, scratch: Path, motto: str) -> None:
    """Each role imports the next one. All roles share the class whose motto is edited."""
    names = [f"r{it}" for it in range(ROLES)]
    spec = [f"goals: {{ all: {{ roles: [{', '.join(names)}] }} }}", "roles:"]
    files = {
        "environment.conf": "",
        "modules/base/manifests/init.pp": BASE.replace("MOTTO", motto).replace("FILES", str(FILES)),
        "modules/base/templates/file.epp": "<%= $motto %> <%= $n %>\n",
    }
    for name, imported in zip(names, [*names[1:], None]):
        imports = f"imports: {{ {imported}: it }}, " if imported else ""
        hooks = "implementations: { default: { reload: 'true' } }"
        spec.append(f"  {name}: {{ min: {MEMBERS}, exports: {{ it: {PORT} }}, {imports}{hooks} }}")
        files[f"modules/role/manifests/{name}/default.pp"] = ROLE.replace("NAME", name)
    files["spec.yaml"] = "\n".join(spec)
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text.replace("FOLDER", str(scratch)))


def preview(tools: Tools, scratch: Path) -> None:
    header("Command", "CPU s", "Wall s", "`puppet apply`, CPU s", "As many applies")
    puppet, ancor = from_debian("puppet", "puppet-agent"), Ancor(tools, scratch, "")
    write_environment(ancor.folder / "old", scratch, "before")
    write_environment(ancor.folder / "new", scratch, "after")

    ancor.run("compile old/spec.yaml --out out")
    certname = json.loads((ancor.folder / "out/model.json").read_text())["instances"][0]["name"]
    # The facts come from a file, so Facter asks no metadata address. That also makes Puppet faster.
    apply = [puppet, "apply", "--no-report", f"--certname={certname}", "--facts_terminus=json"]
    apply += [f"--{it}={scratch}/{it}" for it in ("confdir", "codedir", "vardir", "publicdir")]
    apply += [f"--{it}={scratch}" for it in ("client_datadir", "server_datadir")]
    apply += [f"--hiera_config={ancor.folder}/out/hiera.yaml"]
    apply += [f"--modulepath={ancor.folder}/old/modules"]
    apply += ["--execute", "include(lookup('classes'))"]
    (scratch / "codedir/environments/production").mkdir(parents=True)
    (scratch / "facts").mkdir()
    facts = {"name": certname, "values": {"clientcert": certname}}
    (scratch / f"facts/{certname}.json").write_text(json.dumps(facts))
    peer = median(partial(measure, apply, scratch)).cpu
    assert (scratch / f"file-{FILES}").exists()

    for line in ("check new/spec.yaml", "--json diff old/spec.yaml new/spec.yaml"):
        cost = median(partial(ancor.run, line))
        command = line.removeprefix("--json ").split()[0]
        row(f"`{command}`", cost.cpu, cost.wall, peer, cost.cpu / peer)
    assert len(json.loads(ancor.output())["catalogs"]) == ROLES * FILES
