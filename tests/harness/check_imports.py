"""Fails if a cycle of imports crosses a folder, or if a conductor module imports a higher layer.

    check_imports.py [CHECKOUT]

The files of one folder may import each other. A subfolder counts as a whole, so it must not be in a
cycle with the files or folders beside it. An import of a re-exported name counts as an import of
the file that defines the name.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

# A module of the conductor may import only from its own layer and from earlier layers.
LAYERS = [
    ["error", "event", "plan_report", "random"],
    ["source", "config", "puppet"],
    ["state"],
    ["runtime"],
    ["executor", "reconcile"],
    ["query", "change", "notify"],
    ["stateless", "compose", "supervisor", "catalogue", "debugger", "jobs", "backups"],
]

NOT_CODE = re.compile(r"""//[^\n]*|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.S)
USE = re.compile(r"(\bpub(?:\([^)]*\))? )?\buse ([^;]+);")
PATH = re.compile(r"(?<![\w:])[a-z_]\w*(?:::\w+)+")

Module = tuple[str, ...]


def flatten(tree: str) -> Iterator[tuple[str, Module]]:
    """Yields the local name and the path of each import in the tree of a `use`."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if group:
        members = [group[1] + it.strip() for it in group[2].split(",") if it.strip()]
        for member in members:
            yield from flatten(tree[: group.start()] + member + tree[group.end() :])
    else:
        path, _, alias = tree.strip().partition(" as ")
        parts = tuple(path.removesuffix("::self").split("::"))
        yield alias or parts[-1], parts


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[Module, Path] = {}
        self.names: dict[Module, dict[str, Module]] = defaultdict(dict)
        self.paths: dict[Module, list[Module]] = defaultdict(list)
        for file in sorted(source.rglob("*.rs")):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
            self.files[module] = file
            code = NOT_CODE.sub("", file.read_text()).split("#[cfg(test)]\nmod ")[0]
            for visibility, tree in USE.findall(code):
                for name, path in flatten(tree):
                    self.names[module][name] = path
                    self.paths[module] += [] if visibility else [path]
            self.paths[module] += [tuple(it.split("::")) for it in PATH.findall(USE.sub("", code))]

    def resolve(self, module: Module, path: Module) -> Module | None:
        """Returns the module that defines what a path names, or None if another crate does."""
        for at, part in enumerate(path):
            if part == "crate":
                module = ()
            elif part == "super":
                module = module[:-1]
            elif (*module, part) in self.files:
                module = (*module, part)
            elif self.names[module].get(part, (part,))[0] != part:
                return self.resolve(module, self.names[module][part] + path[at + 1 :])
            elif part != "self":
                return module if at else None
        return module

    def imports(self) -> Iterator[tuple[Path, Path]]:
        for module, file in self.files.items():
            targets = {self.resolve(module, path) for path in self.paths[module]}
            others = sorted(it for it in targets if it is not None and it != module)
            yield from ((file, self.files[it]) for it in others)


def cycles(imports: list[tuple[Path, Path]]) -> Iterator[str]:
    """Describes each import that enters or leaves a subfolder and is on a cycle."""
    edges: dict[Path, dict[Path, str]] = defaultdict(dict)
    for importer, imported in imports:
        shared = next(it for it in importer.parents if it in imported.parents)
        start, end = (shared / it.relative_to(shared).parts[0] for it in (importer, imported))
        edges[start].setdefault(end, f"{importer} imports {imported}")

    def reachable(start: Path) -> set[Path]:
        found: set[Path] = set()
        left = [start]
        while left:
            new = edges.get(left.pop(), {}).keys() - found
            found |= new
            left += new
        return found

    reach = {start: reachable(start) for start in edges}
    for start, end in permutations(sorted(reach), 2):
        if end in edges[start] and start in reach[end] and (start.is_dir() or end.is_dir()):
            yield f"a cycle crosses a folder: {edges[start][end]}"


def upward_imports(source: Path, imports: list[tuple[Path, Path]]) -> Iterator[str]:
    layers = {name: height for height, names in enumerate(LAYERS) for name in names} | {"lib": 0}
    for pair in imports:
        importer, imported = (Path(it.relative_to(source).parts[0]).stem for it in pair)
        if importer not in layers or imported not in layers:
            yield f"add `{importer if imported in layers else imported}` to LAYERS in {__file__}"
        elif layers[importer] < layers[imported]:
            yield f"a lower layer imports a higher one: {pair[0]} imports {pair[1]}"


def main(checkout: Path) -> int:
    faults: list[str] = []
    patterns = ("src", "*/src", "conductor/*/src")
    for source in sorted(it for pattern in patterns for it in checkout.glob(pattern)):
        imports = list(Crate(source).imports())
        faults += cycles(imports)
        if source == checkout / "conductor/src":
            faults += upward_imports(source, imports)
    for fault in dict.fromkeys(faults):
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else ".")))
