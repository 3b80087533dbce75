"""Compare the latencies that `hpu-attn plan` expects with those that the fleet measured."""

import argparse
import math
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card import memory_of
from hpu_attn.tools.sizing.latency import StepTimer
from hpu_attn.tools.sizing.loads import Load
from scripts.fleet.full_size import PROFILE, full_size_flags
from scripts.fleet.table import deployments
from scripts.sweep.page import write_between_markers

PAGE = Path(__file__).parents[2] / "docs" / "sizing.md"
_FILE = Path(__file__).with_name("latencies.yaml")
_FITTED_CONSTANTS = ("attention_tflops", "experts_us", "expert_passes")
_SEARCH_STEPS = (1.2, 1.05, 1.01)


@dataclass(frozen=True)
class Measured:
    name: str
    context: int
    step_ms: dict
    first_token_s: dict = field(default_factory=dict)
    fitted: bool = False


@dataclass(frozen=True)
class Comparison:
    measured: Measured
    batch: int | None  # of a decode step
    prompt_len: int | None  # of a first token
    actual: float
    expected: float

    @property
    def error(self):
        return self.expected / self.actual - 1


class Trial:
    """A measured deployment, started by the dry run behind `hpu-attn plan`."""

    def __init__(self, measured):
        self.measured = measured
        profile = load_profile(PROFILE)
        row = deployments()[measured.name].without_images()  # The measured prompts had none.
        with full_size_flags(row) as flags:
            from hpu_attn.tools.sizing.estimate import planning_of
            from hpu_attn.vllm_plugin.probes.dry_run import config_of, dry_run

            with dry_run(config_of(flags, profile), profile, memory_of(profile)) as run:
                self._stages = planning_of(run)
                self._longest_chunk = run.limits.longest_chunk
                self._chunk_unit = run.chunk_unit

    def compare(self, profile):
        """The buckets stay those of the shipped profile."""
        stages = []
        for stage in self._stages:
            card = replace(stage.time.card, profile=profile)
            stages.append(stage._replace(time=StepTime(card, stage.time.block_size)))
        timer = StepTimer(stages, self._longest_chunk, self._chunk_unit)
        measured = self.measured
        comparisons = []
        for batch, actual in measured.step_ms.items():
            expected = timer.step(Load(batch, measured.context))
            comparisons.append(Comparison(measured, batch, None, actual, expected))
        for prompt_len, actual in measured.first_token_s.items():
            expected = timer.first_token(prompt_len) / 1e3
            comparisons.append(Comparison(measured, None, prompt_len, actual, expected))
        return comparisons


def measurements():
    return [Measured(**row) for row in yaml.safe_load(_FILE.read_text())]


def fit(trials, profile):
    """Change one constant at a time, while that lowers the squares of the errors' logarithms."""

    def misfit(candidate):
        comparisons = [found for trial in trials for found in trial.compare(candidate)]
        return sum(math.log1p(found.error) ** 2 for found in comparisons)

    for step in _SEARCH_STEPS:
        while True:
            candidates = [
                replace(profile, **{name: getattr(profile, name) * factor})
                for name in _FITTED_CONSTANTS
                for factor in (step, 1 / step)
            ]
            best = min([profile, *candidates], key=misfit)
            if best is profile:
                break
            profile = best
    return profile


def as_tables(comparisons):
    summary = ["| Errors | Fitted: median, worst | Held out: median, worst |", "|---|---|---|"]
    kinds = {
        "Between tokens, at batch 1": [found for found in comparisons if found.batch == 1],
        "At larger batches": [found for found in comparisons if (found.batch or 0) > 1],
        "To the first token": [found for found in comparisons if found.prompt_len],
    }
    for kind, of_kind in kinds.items():
        fitted = _median_and_worst([found for found in of_kind if found.measured.fitted])
        held_out = _median_and_worst([found for found in of_kind if not found.measured.fitted])
        summary.append(f"| {kind} | {fitted} | {held_out} |")

    rows = deployments()
    details = [
        "| Deployment, cards | Figure | Measured | Expected | Error |",
        "|---|---|---|---|---|",
    ]
    previous = None
    for found in comparisons:
        measured = found.measured
        name = f"{measured.name}, {rows[measured.name].cards}"
        if not measured.fitted:
            name += " (held out)"
        cells = [name if measured is not previous else "", *_figures(found), _percent(found.error)]
        details.append(f"| {' | '.join(cells)} |")
        previous = measured
    return "\n".join([*summary, "", *details])


def _figures(found):
    if found.batch:
        return f"Batch {found.batch}", f"{found.actual:.1f} ms", f"{found.expected:.1f} ms"
    return (
        f"First token of {found.prompt_len:,}",
        f"{found.actual:.3g} s",
        f"{found.expected:.3g} s",
    )


def _percent(error):
    return f"{round(100 * error):+}%"


def _median_and_worst(comparisons):
    errors = [found.error for found in comparisons]
    return f"{statistics.median(map(abs, errors)):.0%}, {_percent(max(errors, key=abs))}"


def main():
    parser = argparse.ArgumentParser(prog="python -m scripts.fleet.latency", description=__doc__)
    parser.add_argument("--page", action="store_true", help="write the tables of docs/sizing.md")
    parser.add_argument("--fit", action="store_true", help="also find the best constants")
    options = parser.parse_args()
    profile = load_profile(PROFILE)
    trials = [Trial(measured) for measured in measurements()]
    tables = as_tables([found for trial in trials for found in trial.compare(profile)])
    print(tables)
    if options.page:
        write_between_markers("latency", tables, PAGE)
    if options.fit:
        best = fit([trial for trial in trials if trial.measured.fitted], profile)
        for name in _FITTED_CONSTANTS:
            print(f"{name}: {getattr(best, name):.3g} fits best; it is {getattr(profile, name):g}")


if __name__ == "__main__":
    main()
