"""ancor and OpenTofu, each in a scratch folder of its own."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from measure import Cost, inherited, measure
from tools import Tools

CONFIG = "sites: { fleet: { provider: docker, cidr: 100.64.0.0/10, internet: false } }\n"
# This variable turns off the check for updates.
QUIET = {"CHECKPOINT_DISABLE": "1"}


class Ancor:
    def __init__(self, tools: Tools, scratch: Path, spec: str) -> None:
        self.tools, self.folder = tools, Path(tempfile.mkdtemp(dir=scratch))
        self.home = self.folder / "home"
        self.variables = {"ANCOR_HOME": str(self.home)}
        self.reset()
        self.write(spec)

    def reset(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir()
        (self.home / "ancor.yaml").write_text(CONFIG)

    def write(self, spec: str, name: str = "spec.yaml") -> None:
        (self.folder / name).write_text(spec)

    def run(self, line: str) -> Cost:
        return measure([self.tools.ancor, *line.split()], self.folder, self.variables)

    def output(self) -> str:
        return (self.folder / "output").read_text()

    def json(self, line: str) -> Any:  # noqa: ANN401
        self.run(f"--json {line}")
        return json.loads(self.output())

    def plan(self, adds: int, site: str = "fleet") -> Cost:
        """Without a refresh, since the instances are simulated and `ancor` cannot reach them."""
        cost = self.run(f"environment plan spec.yaml --site {site} --no-refresh")
        assert f"\n{adds} to add, " in self.output(), self.output()[-500:]
        return cost

    def first_plan(self, adds: int) -> Cost:
        self.reset()
        return self.plan(adds)

    def next_plan(self, adds: int) -> Cost:
        """From the store as it was at the first call, so that no call meets the plan of another."""
        kept = self.folder / "kept"
        if kept.exists():
            shutil.rmtree(self.home)
            shutil.copytree(kept, self.home)
        else:
            shutil.copytree(self.home, kept)
        return self.plan(adds)

    def simulated_plan(self, verb: str, checks: int) -> Cost:
        cost = measure([self.tools.simulate, self.home, verb, "spec.yaml"], self.folder)
        assert self.output() == f"{checks} checks\n", self.output()
        return cost

    def state_size(self) -> float:
        return sum(it.stat().st_size for it in self.home.glob("state.db*")) / 2**20

    @contextmanager
    def committed(self) -> Iterator[Cost]:
        """Runs the pending plan on simulated instances, and at the end removes their network."""
        try:
            yield measure([self.tools.simulate, self.home, "commit"], self.folder)
        finally:
            measure([self.tools.simulate, self.home, "remove"], self.folder)


class Tofu:
    def __init__(self, tools: Tools, scratch: Path, text: str) -> None:
        self.program, self.folder = tools.tofu, Path(tempfile.mkdtemp(dir=scratch))
        self.write(text)
        self.run("init")

    def write(self, text: str) -> None:
        (self.folder / "main.tf").write_text(text)

    def run(self, command: str, *options: str) -> Cost:
        line = [command, "-input=false", "-no-color", *options]
        return measure([self.program, *line], self.folder, QUIET)

    def plan(self, adds: int) -> Cost:
        cost = self.run("plan", "-out=plan")
        assert f"Plan: {adds} to add" in (self.folder / "output").read_text()
        return cost

    def apply(self, limit: float | None = None) -> float | str:
        """Its wall time, unless it has to be ended at the limit."""
        began = time.monotonic()
        command = [str(self.program), "apply", "-input=false", "-no-color", "plan"]
        variables = {**inherited(), **QUIET}
        try:
            subprocess.run(
                command, cwd=self.folder, env=variables, stdout=DEVNULL, timeout=limit, check=True
            )
        except subprocess.TimeoutExpired:
            return f"over {limit:.0f}"
        return time.monotonic() - began
