"""The systems that are planned, in ARML and in each peer's language."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

PORT = "{ type: single_port, protocol: tcp }"


@dataclass
class Role:
    count: int
    channel: str | None
    imports: list[str] = field(default_factory=list)


BACK_END = ["db_master", "db_slave", "work_queue"]
# The eCommerce system of the ANCOR paper.
CELL = {
    "weblb": Role(2, "http", ["webapp"]),
    "webapp": Role(3, "http", BACK_END),
    "worker": Role(2, None, BACK_END),
    "work_queue": Role(1, "redis"),
    "db_master": Role(1, "querying"),
    "db_slave": Role(2, "querying", ["db_master"]),
}
CELL_SIZE = sum(role.count for role in CELL.values())


def _roles(cells: int, extra: int) -> Iterator[tuple[int, str, Role, int]]:
    for cell in range(cells):
        for name, role in CELL.items():
            yield cell, name, role, role.count + (extra if (cell, name) == (0, "webapp") else 0)


def cells_arml(cells: int, extra: int = 0) -> str:
    """Independent copies of the system, with `extra` more app servers in the first."""
    lines = ["goals:"]
    for cell in range(cells):
        lines += [f"  shop_c{cell}:", "    name: Online shop", "    roles:"]
        lines += [f"      - {name}_c{cell}" for name in CELL]
    lines.append("roles:")
    for cell, name, role, count in _roles(cells, extra):
        lines += [f"  {name}_c{cell}:", f"    name: The {name} of a shop", f"    min: {count}"]
        lines += ["    is_public: true"] if name == "weblb" else []
        lines += ["    implementations:", "      default:"]
        lines += [f"        profile: role::{name}::default"]
        lines += ["    exports:", f"      {role.channel}: {PORT}"] if role.channel else []
        lines += ["    imports:"] if role.imports else []
        lines += [f"      {it}_c{cell}: {CELL[it].channel}" for it in role.imports]
    return "\n".join(lines) + "\n"


def cells_tofu(cells: int, extra: int = 0) -> str:
    """The same as built-in resources, which need no provider. Imports are real references."""
    resources = []
    for nth, (cell, name, role, count) in enumerate(_roles(cells, extra)):
        member = "{ name = it.input.name, address = it.input.address, port = it.input.port }"
        imports = "".join(
            f"      {it} = [for it in terraform_data.{it}_c{cell} : {member}]\n"
            for it in role.imports
        )
        resources.append(f"""resource "terraform_data" "{name}_c{cell}" {{
  count = {count}
  input = {{
    name    = "{name}-c{cell}-${{count.index}}"
    address = "10.{nth // 256}.{nth % 256}.${{count.index + 1}}"
    port    = 8080
    imports = {{
{imports}    }}
  }}
}}
""")
    return "".join(resources)


def fan(importers: int, members: int, version: int = 1) -> str:
    return f"""goals: {{ fan: {{ roles: [front, back] }} }}
roles:
  front:
    min: {importers}
    imports: {{ back: http }}
    implementations: {{ it: {{ run: front, reload: reload }} }}
  back:
    min: {members}
    version: "{version}"
    exports: {{ http: {PORT} }}
    implementations: {{ it: {{ run: back }} }}
"""


def chain(roles: int) -> str:
    """Each role imports the one before it."""
    lines = ["goals: { chain: { roles: [" + ", ".join(f"r{n}" for n in range(roles)) + "] } }"]
    lines.append("roles:")
    for nth in range(roles):
        imports = f", imports: {{ r{nth - 1}: it }}" if nth else ""
        body = f"exports: {{ it: {PORT} }}, implementations: {{ it: {{ run: it }} }}"
        lines.append(f"  r{nth}: {{ {body}{imports} }}")
    return "\n".join(lines) + "\n"


# How many seconds the hook of each kind of step sleeps.
SLEEPS = {"configure": 2.0, "ready": 1.0}


def sleepers() -> str:
    """Three tiers of 20, each of which imports the next."""
    hooks = ", ".join(f"{kind}: sleep {seconds}" for kind, seconds in SLEEPS.items())
    body = f"min: 20, implementations: {{ it: {{ {hooks}, run: exec sleep 600 }} }}"
    return f"""goals: {{ tiers: {{ roles: [front, app, db] }} }}
roles:
  front: {{ {body}, imports: {{ app: it }} }}
  app: {{ {body}, imports: {{ db: it }}, exports: {{ it: {PORT} }} }}
  db: {{ {body}, exports: {{ it: {PORT} }} }}
"""
