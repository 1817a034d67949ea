"""A backup of a volume, beside restic alone on the same files."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from contenders import Ancor
from measure import Cost, header, measure, row
from tools import Tools, from_debian

SPEC = """roles:
  files:
    volumes: { data: { path: /data, size: 10GiB } }
    implementations: { it: { run: exec sleep infinity } }"""
FILE_MIB = 16


def backup(tools: Tools, scratch: Path) -> None:
    restic, ancor = from_debian("restic", "restic"), Ancor(tools, scratch, SPEC)
    print(subprocess.check_output([restic, "version"], text=True))
    repositories = scratch / "repositories"

    def with_ancor(repository: Path) -> Cost:
        (ancor.home / "ancor.yaml").write_text(f"backups: {{ repository: '{repository}' }}")
        # That environment has no data, so this only creates the repository and backs up the store.
        ancor.run("-e empty backup create")
        return ancor.run("backup create --allow-downtime")

    def alone(repository: Path, volume: Path) -> Cost:
        variables = {"RESTIC_REPOSITORY": str(repository), "RESTIC_PASSWORD": "password"}
        measure([restic, "init"], scratch, variables)
        return measure([restic, "--no-cache", "--quiet", "backup", volume], scratch, variables)

    idle = "roles: { idle: { min: 0, implementations: { it: { run: sleep 1 } } } }"
    ancor.write(idle, "empty.yaml")
    ancor.run("-e empty up empty.yaml --yes")
    ancor.run("up spec.yaml --yes")
    try:
        name = ancor.json("instance list")[0]["name"]
        ancor.run(f"instance exec {name} -- printenv ANCOR_VOLUME_DATA")
        volume = Path(ancor.output().strip())
        header("MiB", "Wall s", "restic, wall s", "Ratio", "Peak MiB", "restic, peak MiB")
        for size in (512, 2048):
            for nth in range(len(os.listdir(volume)), size // FILE_MIB):
                (volume / str(nth)).write_bytes(os.urandom(FILE_MIB << 20))
            costs: tuple[list[Cost], list[Cost]] = ([], [])
            for nth in range(6):
                shutil.rmtree(repositories, ignore_errors=True)
                os.sync()
                new = repositories / f"{size}-{nth}"
                costs[nth % 2].append(alone(new, volume) if nth % 2 else with_ancor(new))
            own, peer = (sorted(it, key=lambda cost: cost.wall)[1] for it in costs)
            row(size, own.wall, peer.wall, own.wall / peer.wall, own.memory, peer.memory)
    finally:
        ancor.run("down --yes")
