"""Prints a line for each suite in a JUnit report of nextest's.

It exits with 1 if a test has failed, or if a suite ran no test.
"""

import argparse
import sys
from pathlib import Path
from xml.etree import ElementTree


def suite_of(case: ElementTree.Element, modules: list[list[str]]) -> str:
    binary = case.attrib["classname"].rpartition("::")[2]
    for suite, module in modules:
        if f"{binary}::{case.attrib['name']}".startswith(f"{module}::"):
            return suite
    return "cli" if binary == "e2e" else "crates"


def has_failed(case: ElementTree.Element) -> bool:
    return any(child.tag in ("failure", "error") for child in case)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", action="append", default=[], metavar="SUITE=BINARY::MODULE")
    parser.add_argument("report", type=Path)
    parser.add_argument("suites", nargs="+")
    arguments = parser.parse_args()
    modules = [pair.split("=") for pair in arguments.module]

    # nextest writes no report if it stops before the first test.
    report: Path = arguments.report
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    ran = [case for case in cases if case.find("skipped") is None]

    status = 0
    for suite in arguments.suites:
        own = [case for case in ran if suite_of(case, modules) == suite]
        failed = [case.attrib["name"] for case in own if has_failed(case)]
        if not own:
            print(f"{suite}: FAILED, because it ran no test")
        else:
            print(f"{suite}: {len(own) - len(failed)} passed, {len(failed)} failed")
        for name in failed:
            print(f"  FAILED {name}")
        if failed or not own:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
