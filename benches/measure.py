"""What a command costs, and tables of that."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Union

Word = Union[str, Path]


@dataclass
class Cost:
    """Seconds, and the peak of resident MiB. Children that it has waited for count too."""

    cpu: float
    wall: float
    memory: float


def inherited() -> dict[str, str]:
    """Without what may name the store or the server of whoever runs this, or ask for logs."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("ANCOR_", "TF_"))}


def measure(command: Sequence[Word], folder: Path, variables: Mapping[str, str] = {}) -> Cost:
    """Runs a command that must succeed. What it prints is left in `output` and `errors`."""
    # A child's peak memory starts at its parent's size, so GNU time, which is small, is the parent.
    timed: list[Word] = ["time", "--format=%M", "--output=peak", *command]
    with open(folder / "output", "w") as output, open(folder / "errors", "w") as errors:
        began = time.monotonic()
        child = subprocess.Popen(
            timed,
            cwd=folder,
            env={**inherited(), **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall = time.monotonic() - began
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        said = (folder / "errors").read_text()[-2000:]
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{said}")
    return Cost(usage.ru_utime + usage.ru_stime, wall, int((folder / "peak").read_text()) / 1024)


def median(run: Callable[[], Cost], times: int = 5) -> Cost:
    """The run in the middle, by CPU time."""
    return sorted((run() for _ in range(times)), key=lambda cost: cost.cpu)[times // 2]


def cpu_of(process: int) -> float:
    """The seconds that a running process has used so far, in all its threads."""
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def header(*titles: str) -> None:
    row(*titles)
    print("|" + "---|" * len(titles))


def row(*cells: str | float | None) -> None:
    def text(cell: str | float | None) -> str:
        if cell is None or isinstance(cell, str):
            return cell or ""
        return f"{cell:,.0f}" if isinstance(cell, int) or cell >= 100 else f"{cell:#.3g}"

    print("| " + " | ".join(map(text, cells)) + " |", flush=True)
