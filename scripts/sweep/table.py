"""The command line of the sweeps that try a few cases on each family."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from pydantic import ValidationError

from hpu_attn.errors import InputError
from hpu_attn.vllm_plugin.launch import opt_in_quietly
from scripts.sweep.tiny import Family, all_families
from scripts.sweep.trial import Outcome


def print_sweep(sweep_family, description):
    """Prints a line for each case of each family. The status is 1 if any is wrong or fails."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model_types", nargs="*", help="transformers' names; by default all")
    parser.add_argument("--model-impl", default="auto")
    options = parser.parse_args()
    opt_in_quietly("cpu")
    verdicts = Counter()
    for family in [Family(name) for name in options.model_types] or all_families():
        with tempfile.TemporaryDirectory() as home:
            try:
                outcomes = sweep_family(family, Path(home), model_impl=options.model_impl)
            except Exception as error:
                outcomes = {"tiny model": Outcome("failed", repr(error))}
        for case, outcome in outcomes.items():
            verdicts[outcome.verdict] += 1
            detail = " ".join(outcome.detail.split())
            print(family.model_type, case, outcome.verdict, detail, sep="\t", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return int(bool(verdicts["wrong"] or verdicts["failed"]))


def outcome_of(error):
    """pydantic wraps a refusal that comes while vLLM checks its configuration."""
    if isinstance(error, ValidationError):
        error = error.errors()[0].get("ctx", {}).get("error", error)
    if isinstance(error, InputError):
        return Outcome("refused", str(error))
    return Outcome("failed", repr(error))
