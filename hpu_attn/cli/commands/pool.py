"""Show what a KV pool holds, verify its entries, or purge one model's."""

import argparse
import json
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from hpu_attn.config.errors import InputError
from hpu_attn.pool.address import Address, parse_address
from hpu_attn.pool.connection import connect
from hpu_attn.pool.inventory import Holding, Inventory
from hpu_attn.pool.store import StoreError

_FORMAT = 1  # of the JSON output
# What each action counts, besides entries and bytes.
_COUNTS = {"show": (), "verify": ("damaged", "later_format", "removed"), "purge": ("removed",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Without `choices`, since argparse would quote a URL that stood here, with its password.
    parser.add_argument("action", nargs="?", metavar="show|verify|purge", help="default: show")
    parser.add_argument("url", metavar="URL", help="as for --kv-pool")
    parser.add_argument("--model", help="what to purge: a model or key space, as show names it")
    parser.add_argument("--remove", action="store_true", help="verify removes what is damaged")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    action, address = _checked(args)
    progress = partial(tqdm, desc=action.capitalize(), unit=" entries", leave=False)
    with closing(connect(address)) as connection:
        try:
            inventory = Inventory(connection.backend, progress)
            if action == "purge":
                holdings = inventory.purge(args.model)
            elif action == "verify":
                holdings = inventory.verify(args.remove)
            else:
                holdings = inventory.show()
        except StoreError as error:
            raise InputError(f"The KV pool {address.name} has failed: {error}.") from None
    spaces = [_as_json(holding, action) for holding in holdings]
    added = ("entries", "bytes", *_COUNTS[action])
    result = {"format": _FORMAT, "store": address.name, "action": action}
    result |= {name: sum(space[name] for space in spaces) for name in added}
    result |= {"notices": connection.notices, "spaces": spaces}
    print(json.dumps(result, indent=2) if args.json else _as_text(result))
    return int(action == "verify" and result["damaged"] != result["removed"])


def _checked(args: argparse.Namespace) -> tuple[str, Address]:
    if args.action is None and args.url in _COUNTS:
        raise InputError(f"pool {args.url} needs the pool's URL after it, before any flag.")
    if (action := args.action or "show") not in _COUNTS:
        raise InputError("Before the pool's URL there may stand only show, verify or purge.")
    if (action == "purge") != (args.model is not None):
        raise InputError("purge needs --model, and show and verify do not take it.")
    if args.remove and action != "verify":
        raise InputError("--remove goes with verify. To remove a model's entries, use purge.")
    address = parse_address(args.url)
    if address.folder and not address.folder.exists():
        raise InputError(f"There is no KV pool at {address.name}: the folder does not exist.")
    return action, address


def _as_json(holding: Holding, action: str) -> dict[str, Any]:
    layout = asdict(holding.label) if holding.label else {}
    layout.pop("format", None)
    layout.pop("is_empty", None)
    if not layout.get("state_dtypes"):
        layout.pop("state_dtypes", None)
    counts = vars(holding) | {"damaged": holding.faults.total()}
    return {
        "model": layout.pop("model", None),
        "space": holding.space,
        "layout": layout or None,
        **{name: counts[name] for name in ("entries", "bytes", *_COUNTS[action])},
        **({"faults": dict(holding.faults)} if action == "verify" else {}),
    }


def _as_text(result: dict[str, Any]) -> str:
    counts = _COUNTS[result["action"]]
    headers = ["Model", "Key space", "Layout", "Entries", "Size"]
    headers += [name.replace("_", " ").capitalize() for name in counts]
    rows = []
    notes = []
    for space in result["spaces"]:
        name = space["space"] or "(unreadable)"
        description = [space["model"] or "(unnamed)", name, _layout(space["layout"])]
        rows.append([*map(_printable, description), *_figures(space, counts)])
        for cause, count in space.get("faults", {}).items():
            notes.append(f"{name}: {count} x an entry {cause}")
    rows.append(["Total", "", "", *_figures(result, counts)])
    notes += [f"Note: {notice}." for notice in result["notices"]]
    table = tabulate(rows, headers, tablefmt="plain", disable_numparse=True)
    return "\n".join([table, *notes])


def _figures(totals: dict[str, Any], counts: tuple[str, ...]) -> list[str]:
    figures = [f"{totals['entries']:,}", tqdm.format_sizeof(totals["bytes"], "B")]
    return figures + [f"{totals[name]:,}" for name in counts]


def _printable(text: str) -> str:
    """Any writer of the store can choose a label's text, which must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def _layout(layout: dict[str, Any] | None) -> str:
    if not layout:
        return ""
    ranks = f"TP {layout['tp_size']}, PP {len(layout['stage_layers'])}"
    layerwise = ", layerwise" if layout["layerwise"] else ""
    states = ", with recurrent states" if "state_dtypes" in layout else ""
    return f"{layout['cache_dtype']}, blocks of {layout['block_size']}, {ranks}{layerwise}{states}"
