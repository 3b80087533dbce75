"""Run each of the fleet's deployments twice: tiny on the double, and at full size through `plan`.

It exits with 1 if one is served wrong, fails or does not fit.
"""

import argparse
import sys

from scripts.fleet.full_size import plan_full_size
from scripts.fleet.on_double import run_tiny
from scripts.fleet.page import Result, count, write_table
from scripts.fleet.table import deployments


def main():
    parser = argparse.ArgumentParser(prog="python -m scripts.fleet", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--page", action="store_true", help="write their rows of docs/models.md")
    options = parser.parse_args()
    rows = deployments()
    if unknown := set(options.names) - set(rows):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(rows)}.")

    results = []
    for name in options.names or rows:
        result = Result(rows[name], tiny=run_tiny(rows[name]), full=plan_full_size(rows[name]))
        print(f"{name}\n    tiny: {result.tiny.verdict} ({result.tiny.detail})")
        print(f"    full: {result.full.verdict} ({result.full.detail})", flush=True)
        results.append(result)
    print(f"{count([result.status for result in results])}.")
    if any(result.is_fault for result in results):
        return 1
    if options.page:
        write_table(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
