"""Puts the report together. A step that fails is recorded, and what can still run does."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings, drop_in_notices
from hpu_attn.device import habana
from hpu_attn.tools.doctor import facts
from hpu_attn.tools.doctor.facts import Setting
from hpu_attn.tools.doctor.recipe.contents import Recipe, Server
from hpu_attn.tools.doctor.recipe.review import Review, review_recipe
from hpu_attn.tools.doctor.shared_memory import check_shared_memory


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclass
class Report:
    versions: dict[str, str | None] = field(default_factory=facts.versions)
    device: dict[str, object] | None = None
    profile: dict[str, Any] | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    drop_in: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)  # worth knowing, but no failure
    checks: list[Check] = field(default_factory=list)
    recipe: Review | None = None

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def record(self, name: str, ok: bool, detail: str) -> None:
        self.checks.append(Check(name, ok, " ".join(detail.split())))

    @contextmanager
    def recording_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever a runtime raises is a finding.
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            self.record(name, False, f"{kind}{error}")


def examine(choose_device: Callable[[], str], by_argument: bool) -> Report:
    """`choose_device` runs before torch is imported. `by_argument` says that --device was given."""
    report = Report()
    settings = Settings()
    as_given = recipe_of_environment()  # before we add our defaults
    with report.recording_failure("set-up"):
        settings = Settings.from_env()
        report.notes += drop_in_notices() if settings.drop_in else settings.notices()
        report.settings = facts.describe_settings(settings, {})
        _examine_device(report, settings, choose_device(), by_argument)
    with report.recording_failure("drop-in"):
        # Its status imports the host plugins, and they import vLLM.
        report.drop_in = _drop_in_status() if settings.drop_in else {"enabled": False}
        for problem in report.drop_in.get("problems", ()):
            report.record("drop-in", False, problem)
    if not settings.drop_in:
        report.recipe = review_recipe(as_given, [], asked=False)
        # The server's limits are not known, so its problems fail nothing.
        report.notes += report.recipe.servers[0].problems
    return report


def examine_recipe(recipe: Recipe, typed: list[str]) -> Report:
    """Takes no card, so it can run beside the server that the recipe started."""
    review = review_recipe(recipe, typed)
    report = Report(notes=recipe.notes, recipe=review)
    for server in review.servers:
        detail = " ".join(server.problems) or "no flag is refused"
        if len(review.servers) > 1:
            detail = f"{server.place}: {detail}"
        report.record("recipe", not server.problems, detail)
    return report


def recipe_of_environment() -> Recipe:
    return Recipe([Server("this environment", dict(os.environ), arguments=None)])


def _examine_device(report: Report, settings: Settings, name: str, by_argument: bool) -> None:
    from hpu_attn import native
    from hpu_attn.attention.kernels.kernel import choose_kernel
    from hpu_attn.device.registry import device_for, profile_for
    from hpu_attn.tools.doctor.collective import take_card
    from hpu_attn.tools.doctor.self_check import self_checks

    device = device_for(name)
    profile = profile_for(device, settings)
    report.profile = asdict(profile)
    kernel = choose_kernel(settings.kernel, device)
    from_profile = f"profile {profile.name}"
    graphs = settings.captures(device.graphs.by_default)
    build = native.build()
    decided = {
        "device": Setting(name, "command line" if by_argument else "detected"),
        "profile": Setting(profile.name, "device"),
        "kernel": Setting(kernel, "device"),
        "cpu_build": Setting(build, "detected"),
        "graphs": Setting(graphs, "device"),
        "bucketing": Setting(settings.pads(graphs, device.graphs.by_default), "device"),
        "decode_graphs": Setting(profile.decode_graphs, from_profile),
        "prompt_graphs": Setting(profile.prompt_graphs, from_profile),
        "contiguous": Setting("auto", from_profile),
        "defrag": Setting("auto", from_profile),
    }
    report.settings = facts.describe_settings(settings, decided)
    if build is None:
        report.notes.append(f"The CPU runs the slower portable kernel: {native.MISSING}.")
    enough, detail = check_shared_memory()
    if enough or (name == "hpu" and habana.card_count() > 1):
        report.record("shared memory", enough, detail)
    else:  # One rank needs none.
        report.notes.append(detail)
    # The ranks of this check need the cards, so it runs before this process takes one.
    were_in_use = device.ops.hpu is not None and _examine_collectives(report, graphs)
    take_card(device, 0, is_patient=were_in_use)
    report.device = {
        "type": name,
        "graph_backend": device.graphs.name,
        "fused_kernel_built": build is not None,
        "fused_kernel_build": build,
        **{f"{key}_bytes": size for key, size in device.memory.state()._asdict().items()},
    }
    for title, check in self_checks(device, profile, kernel, settings.precision(), graphs):
        with report.recording_failure(title):
            report.record(title, True, check())


def _examine_collectives(report: Report, graphs: bool) -> bool:
    """Whether the check ran and passed."""
    from hpu_attn.tools.doctor.collective import NotTried, check_collectives

    with report.recording_failure("collectives"):
        try:
            report.record("collectives", True, check_collectives(graphs))
            return True
        except NotTried as reason:
            report.notes.append(f"Collectives were not checked: {reason}.")
    return False


def _drop_in_status() -> dict[str, Any]:
    from hpu_attn.compat.drop_in import status

    return status()
