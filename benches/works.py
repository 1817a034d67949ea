"""Each work measures one thing, and prints its table."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import relocation
from backups import backup
from contenders import Ancor, Tofu
from lookups import hiera
from measure import Cost, header, measure, median, row
from previews import preview
from systems import CELL_SIZE, SLEEPS, cells_arml, cells_tofu, chain, fan, sleepers
from tools import CHECKOUT, Tools


def beside(own: Cost, peer: Cost | None) -> list[float | None]:
    if peer is None:
        return [own.cpu, own.memory, None, None, None]
    return [own.cpu, own.memory, peer.cpu, peer.memory, peer.cpu / own.cpu]


def plan(tools: Tools, scratch: Path) -> None:
    header("Instances", "CPU s", "MiB", "OpenTofu's CPU s", "Its MiB", "Times less CPU")
    for cells in (1, 100, 1000):
        count = cells * CELL_SIZE
        own = median(partial(Ancor(tools, scratch, cells_arml(cells)).first_plan, count))
        peer = Tofu(tools, scratch, cells_tofu(cells)).plan(count) if tools.with_peers else None
        row(count, *beside(own, peer))


def one_more(tools: Tools, scratch: Path) -> None:
    header("Among", "CPU s", "MiB", "OpenTofu's CPU s", "Its MiB", "Times less CPU")
    cells, count, peer = 100, 100 * CELL_SIZE, None
    ancor = Ancor(tools, scratch, cells_arml(cells))
    ancor.plan(count)
    with ancor.committed():
        ancor.write(cells_arml(cells, extra=1))
        own = median(partial(ancor.next_plan, 1))
    if tools.with_peers:
        tofu = Tofu(tools, scratch, cells_tofu(cells))
        tofu.plan(count)
        tofu.apply()
        tofu.write(cells_tofu(cells, extra=1))
        peer = median(partial(tofu.plan, 1), 3)
    row(count, *beside(own, peer))


def refresh(tools: Tools, scratch: Path) -> None:
    header("Instances", "Without a refresh, wall s", "With it", "Added")
    for count in (100, 1000):
        ancor = Ancor(tools, scratch, fan(count // 10, count - count // 10))
        ancor.plan(count)
        with ancor.committed():
            without = median(partial(ancor.simulated_plan, "plan-no-refresh", 0)).wall
            with_it = median(partial(ancor.simulated_plan, "plan", count)).wall
        row(count, without, with_it, with_it - without)


def scale(tools: Tools, scratch: Path) -> None:
    def first(spec: str, count: int) -> list[float]:
        ancor = Ancor(tools, scratch, spec)
        cost = median(partial(ancor.first_plan, count))
        return [cost.cpu, cost.memory, ancor.state_size()]

    def upgrade(importers: int) -> list[float]:
        ancor = Ancor(tools, scratch, fan(importers, 10 * importers))
        ancor.plan(11 * importers)
        with ancor.committed():
            ancor.write(fan(importers, 10 * importers, version=2))
            cost = median(partial(ancor.next_plan, 10 * importers))
            return [cost.cpu, cost.memory, ancor.state_size()]

    def compare(work: str, tenth: list[float], whole: list[float]) -> None:
        row(work, *(f"{a:.3g} to {b:.3g}: {b / a:.1f} times" for a, b in zip(tenth, whole)))

    header("From a tenth to", "CPU s", "MiB", "State, MiB")
    compare("110,000 instances", *(first(cells_arml(n), n * CELL_SIZE) for n in (1000, 10_000)))
    compare(
        "1,000 importers of 10,000 members", *(first(fan(n, 10 * n), 11 * n) for n in (100, 1000))
    )
    compare("An upgrade of those members", upgrade(100), upgrade(1000))
    compare("A chain of 50,000 roles", *(first(chain(n), n) for n in (5000, 50_000)))


def relocate(tools: Tools, scratch: Path) -> None:
    header("Web servers", "In waves, CPU s", "One at a time", "Fast Downward", "Times less CPU")
    for webs in (10, 50, 200, 1000, 2000):
        costs = []
        for in_flight in ("25%", "1"):
            ancor = Ancor(tools, scratch, relocation.arml(webs, in_flight, is_moved=False))
            ancor.write(relocation.arml(webs, in_flight, is_moved=True), "moved.yaml")
            costs.append(median(partial(ancor.run, "diff spec.yaml moved.yaml")).cpu)
            assert f"\n{webs + 2} to add, " in ancor.output() and "Downtime" not in ancor.output()
        peer = None
        if tools.with_peers and webs <= 200:
            for name, text in zip(["domain.pddl", "problem.pddl"], relocation.pddl(webs)):
                (scratch / name).write_text(text)
            line = "--alias lama-first domain.pddl problem.pddl".split()
            peer = measure([sys.executable, tools.fast_downward, *line], scratch).cpu
        row(webs, *costs, peer, peer and peer / max(costs))


def critical_path(tools: Tools, scratch: Path) -> None:
    header("Steps", "Critical path, s", "The commit, s", "Times")
    ancor, walls = Ancor(tools, scratch, sleepers()), []
    for _ in range(3):
        steps = ancor.json("environment plan spec.yaml --site local")["steps"]
        try:
            walls.append(ancor.run("environment commit").wall)
        finally:
            ancor.run("down --yes")
    wall = sorted(walls)[1]
    ends: list[float] = []
    for step in steps:
        start = max((ends[it] for it in step["after"]), default=0)
        ends.append(start + SLEEPS.get(step["kind"], 0))
    row(len(steps), max(ends), wall, wall / max(ends))


def commit(tools: Tools, scratch: Path) -> None:
    header("Instances", "Wall s", "CPU s", "MiB", "`tofu apply`, wall s")
    for cells in (10, 100, 1000):
        count, peer = cells * CELL_SIZE, None
        ancor = Ancor(tools, scratch, cells_arml(cells))
        ancor.plan(count)
        with ancor.committed() as own:
            assert [it["stage"] for it in ancor.json("instance list")] == ["deploy"] * count
        if tools.with_peers:
            tofu = Tofu(tools, scratch, cells_tofu(cells))
            tofu.plan(count)
            peer = tofu.apply(limit=60 + 2 * own.wall)
        row(count, own.wall, own.cpu, own.memory, peer)


def explore(tools: Tools, scratch: Path) -> None:
    header("The shop's", "Steps", "Runs", "States", "Wall s")
    spec = (CHECKOUT / "arml-examples/ecommerce.yaml").read_text()
    ancor = Ancor(tools, scratch, spec)
    for change, edit in [
        ("First deployment", None),
        ("Growth to 5 app servers", "min: 5"),
        ("Upgrade of its app servers", "min: 3\n    version: 2"),
    ]:
        ancor.write(spec.replace("min: 3", edit or ""), "new.yaml")
        cost = ancor.run("--json debug explore spec.yaml" + (" --to new.yaml" if edit else ""))
        found = json.loads(ancor.output())
        assert found["is_exhaustive"] and found["faults"] == 1
        row(change, found["steps"], found["runs"], found["states"], cost.wall)


def placement(tools: Tools, _: Path) -> None:
    header("Instances", "Hosts", "Placing, s", "Planning and verifying, s")
    for hosts in (1_000, 10_000):
        runs = [subprocess.check_output([tools.placement, str(hosts)]).split() for _run in range(5)]
        row(
            10 * hosts,
            hosts,
            *(statistics.median(map(float, it)) for it in zip(*runs, strict=True)),
        )


def build(_: Tools, scratch: Path) -> None:
    header("Cores", "Wall s", "CPU s")
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    manifest = f"--manifest-path={CHECKOUT / 'Cargo.toml'}"
    measure(["cargo", "fetch", "--locked", manifest], scratch)
    line = ["taskset", "-c", cores, "cargo", "build", "--locked", "--target-dir=target", manifest]
    cost = measure(line, scratch)
    row(cores.count(",") + 1, cost.wall, cost.cpu)


WORKS: dict[str, Callable[[Tools, Path], None]] = {
    "plan": plan,
    "one-more": one_more,
    "refresh": refresh,
    "scale": scale,
    "placement": placement,
    "relocate": relocate,
    "hiera": hiera,
    "preview": preview,
    "critical-path": critical_path,
    "commit": commit,
    "explore": explore,
    "backup": backup,
    "build": build,
}
