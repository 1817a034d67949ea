"""The programs that are measured. Each is built or installed when it is first needed."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ancor-benches"


class Missing(Exception):
    """Why a work cannot be measured on this machine."""


class Tools:
    def __init__(self, with_peers: bool) -> None:
        self.with_peers = with_peers
        from_debian("time", "time")

    @cached_property
    def _built(self) -> dict[str, Path]:
        targets = "--bin ancor --bench simulate --bench placement"
        build = f"cargo build --release --locked --workspace {targets}".split()
        said = subprocess.check_output([*build, "--message-format=json"], cwd=CHECKOUT, text=True)
        built = (it for it in map(json.loads, said.splitlines()) if it.get("executable"))
        return {it["target"]["name"]: Path(it["executable"]) for it in built}

    @property
    def ancor(self) -> Path:
        return self._built["ancor"]

    @property
    def simulate(self) -> Path:
        return self._built["simulate"]

    @property
    def placement(self) -> Path:
        return self._built["placement"]

    @cached_property
    def tofu(self) -> Path:
        program = CACHE / "opentofu/bin/tofu"
        if not program.exists():
            conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
            if conda is None:
                raise Missing("OpenTofu comes from conda-forge, and there is no micromamba")
            create = "create -y -q --override-channels -c conda-forge opentofu=1.11 -p".split()
            install("OpenTofu", conda, *create, program.parent.parent)
        return program

    @cached_property
    def fast_downward(self) -> Path:
        program = CACHE / "downward/up_fast_downward/downward/fast-downward.py"
        if not program.exists():
            pip = "-m pip install -q --disable-pip-version-check --no-deps --target".split()
            package = "up-fast-downward==1.0.0"
            install("Fast Downward", sys.executable, *pip, CACHE / "downward", package)
        return program


def from_debian(program: str, package: str) -> str:
    def find() -> str | None:
        return shutil.which(program) or shutil.which(program, path="/usr/sbin")

    if not find():
        apt = ["sudo", "apt-get"] if os.geteuid() else ["apt-get"]
        install(package, *apt, "-qq", "update")
        install(package, *apt, "-qq", "install", "-y", "--no-install-recommends", package)
    return find() or program


def install(what: str, *command: str | Path) -> None:
    try:
        subprocess.run(command, check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Missing(f"{what} could not be installed: {error}") from error


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"On {cores} cores of {next(names, 'an unknown processor')} with {memory:.0f} GiB."
