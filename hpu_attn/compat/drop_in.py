"""Installs our `flat_pa` in vllm-gaudi or vllm-hpu-extension, and reports on that."""

import os
from typing import Any

from hpu_attn.compat import default_path, hosts, level
from hpu_attn.compat.default_path import FLAG, MARK
from hpu_attn.compat.kernel import flat_pa
from hpu_attn.compat.level import logger
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings, drop_in_notices

SWITCH = "HPU_ATTN_DROP_IN"
PLUGIN = "hpu_attn_drop_in"
_UNKNOWN_WRITE = " Its cache write is not known, so decode runs at the costlier exact level."
_NO_HOST = f"{SWITCH} is set, but neither {' nor '.join(hosts.HOMES)} is installed."


def install() -> None:
    """Patch each host that we know, if HPU_ATTN_DROP_IN is true. A second call patches nothing.

    A host that is refused keeps its kernel and its default path, and serves as it did before.
    """
    if not _enabled():
        return
    if not (names := hosts.present()):
        logger.warning(_NO_HOST)
        return
    choice = default_path.choose()
    before = {name: os.environ.get(name) for name in (FLAG, MARK)}
    default_path.publish(choice)  # Before the import, in which a host may read it.
    changed = os.environ.get(FLAG) != before[FLAG]
    found = [hosts.examine(name) for name in names]
    if all(host.refusal for host in found):
        _restore(before)
    for host in found:
        home = hosts.HOMES[host.name]
        if changed:
            default_path.forget_reading(home)
        if host.refusal:
            logger.warning(_refused(host))
        elif not host.patched:
            host.ops.flat_pa = flat_pa  # type: ignore[union-attr]
            if refusal := hosts.replace_mla(host.ops):
                logger.warning("hpu_attn leaves %s's flat_pa_mla alone: %s.", host.name, refusal)
            if choice.contiguous:
                default_path.guard_contiguous(host.name, choice)
            copies = "" if level.adopt(home) else _UNKNOWN_WRITE
            logger.info("hpu_attn replaced flat_pa in %s, with %s%s", host.name, choice, copies)
            for notice in drop_in_notices():
                logger.warning(notice)


def status() -> dict[str, Any]:
    """What `install` does here, as JSON. It imports the hosts, but patches and sets nothing.

    enabled     whether HPU_ATTN_DROP_IN is true
    hosts       for each that is installed: name, generation, patched, refusal
    contiguous  the VLLM_CONTIGUOUS_PA that the host gets; null if we leave it alone. A profile's
                true holds only for an engine without prefix caching, as `guard_contiguous` says.
    profile     the profile that chose it; null if none did
    problems    why the drop-in was asked for and would not work
    """
    found = [hosts.examine(name) for name in hosts.present()]
    enabled = False
    choice = None
    problems = []
    try:
        enabled = _enabled()
        if enabled and not all(host.refusal for host in found):
            choice = default_path.choose()
            problems += [choice.problem] if choice.problem else []
    except InputError as error:
        problems.append(str(error))
    if enabled:
        problems += [_refused(host) for host in found if host.refusal] if found else [_NO_HOST]
        allowed = os.environ.get("VLLM_PLUGINS")
        if allowed is not None and PLUGIN not in allowed.split(","):
            problems.append(f"VLLM_PLUGINS={allowed!r} keeps the drop-in out. Add {PLUGIN} to it.")
    return {
        "enabled": enabled,
        "hosts": [
            {"name": h.name, "generation": h.generation, "patched": h.patched, "refusal": h.refusal}
            for h in found
        ],
        "contiguous": choice.contiguous if choice else None,
        "profile": choice.profile if choice else None,
        "problems": problems,
    }


def _enabled() -> bool:
    return Settings.from_env({SWITCH: os.environ.get(SWITCH, "")}).drop_in


def _refused(host: hosts.Host) -> str:
    return (
        f"hpu_attn leaves {host.name} unpatched: {host.refusal}. "
        f"Use a version that docs/migrating.md lists, or unset {SWITCH}."
    )


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
