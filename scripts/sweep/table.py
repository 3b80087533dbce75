"""The command line of the sweeps that try a few cases on each family."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import transformers

from hpu_attn.vllm_plugin.launch import opt_in_quietly
from scripts.sweep.tiny import Family, all_families
from scripts.sweep.trial import Outcome, hold, refusal_of, short_collections


def print_sweep(sweep_family, description):
    """Prints a line for each case of each family. The status is 1 if any is wrong or fails."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model_types", nargs="*", help="transformers' names; by default all")
    parser.add_argument("--model-impl", default="auto")
    options = parser.parse_args()
    opt_in_quietly("cpu")
    transformers.logging.disable_progress_bar()
    verdicts = Counter()
    for family in [Family(name) for name in options.model_types] or all_families():
        with tempfile.TemporaryDirectory() as home, short_collections():
            outcomes = _outcomes(sweep_family, family, Path(home), options.model_impl)
        for case, outcome in outcomes.items():
            verdicts[outcome.verdict] += 1
            detail = " ".join(outcome.detail.split())
            print(family.model_type, case, outcome.verdict, detail, sep="\t", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return int(bool(verdicts["wrong"] or verdicts["failed"]))


def _outcomes(sweep_family, family, home, model_impl):
    """A family that is not served as it is has no further cases."""
    arguments = {"model_impl": model_impl, "language_model_only": family.is_multimodal}
    folder = str(home / "as it is")
    try:
        family.save_config(folder)
        outcome = refusal_of(folder, **arguments)
        if outcome is None:
            outcome = hold(folder, family.load(family.save(folder)), **arguments)
    except Exception as error:  # transformers has no such tiny model.
        outcome = Outcome("not built", repr(error))
    if outcome.verdict != "served":
        return {"the tiny model": outcome}
    return sweep_family(family, home, model_impl=model_impl)
