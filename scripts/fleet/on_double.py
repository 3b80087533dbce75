"""Serves a deployment's tiny model on the double of a Gaudi 2, beside transformers.

The runtime's mode is fixed for a process, so each deployment gets one.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import torch

from hpu_attn.vllm_plugin.launch import offline_engine, opt_in_quietly
from scripts.fleet.checkpoints import save_config, tiny_checkpoint, tiny_config
from scripts.fleet.table import deployments
from scripts.sweep.sizes import POSITIONS
from scripts.sweep.trial import BOUND, Outcome, outcome_of
from tests.doubles.processes import STARTUP, run_python
from tests.models import random_prompts

# They follow the deployment's flags, so that a short prompt has several blocks and chunks.
_TINY_FLAGS = [
    f"--max-model-len={POSITIONS}",
    "--max-num-batched-tokens=32",
    "--max-num-seqs=4",
    "--block-size=8",
    "--skip-tokenizer-init",
]
_PROMPTS = random_prompts([1, 9, 22], shared=17)
_NEW_TOKENS, _TOP = 8, 5
_MOST_BFLOAT16_RATIO = 2
_CARD_MIB = "64"


def run_tiny(row):
    with tempfile.TemporaryDirectory() as home:
        done = run_python(
            "-m",
            __name__,
            row.name,
            home=home,
            runtime=STARTUP,
            HABANA_DOUBLE_MIB=_CARD_MIB,
            **row.environment(),
        )
    if done.returncode:
        return Outcome("failed", done.stderr)
    return Outcome(**json.loads(done.stdout.splitlines()[-1]))


def _run(row, home):
    from hpu_attn.vllm_plugin.versions.dry_start import engine_arguments

    ranks = min(row.cards, 2)
    folder = save_config(row, tiny_config(row.model), home / "config")
    parsed = engine_arguments([folder, *row.serve_flags(ranks), *_TINY_FLAGS])
    arguments = _changed(parsed, engine_arguments([folder]))
    try:
        parsed.create_engine_config()  # A model that is refused here needs no weights.
    except ValueError as error:
        return outcome_of(error)

    exact = tiny_checkpoint(row, home / "float32", ranks, torch.float32)
    rounded = tiny_checkpoint(row, home / "bfloat16", ranks, torch.bfloat16)
    try:
        if row.weights != "MXFP4":  # A Gaudi's operator for it has only bfloat16.
            with offline_engine(exact.folder, "hpu", **arguments, dtype="float32") as engine:
                _check_float32(engine, exact)
        with offline_engine(exact.folder, "hpu", **arguments, dtype="bfloat16") as engine:
            ratio = _bfloat16_ratio(engine, exact, rounded)
    except AssertionError as error:
        return Outcome("wrong", str(error))
    except ValueError as error:
        return outcome_of(error)
    return Outcome("served" if ratio <= _MOST_BFLOAT16_RATIO else "wrong", f"{ratio:.2f}")


def _changed(parsed, defaults):
    """The arguments of vllm.LLM that the flags stand for."""
    names = (field.name for field in dataclasses.fields(parsed))
    return {x: getattr(parsed, x) for x in names if getattr(parsed, x) != getattr(defaults, x)}


def _check_float32(engine, exact):
    for _ in range(2):  # The second time, the prompts' blocks are cached.
        if hasattr(exact, "check"):  # It also tries the other rounding of FP8 numbers near a tie.
            exact.check(engine, _PROMPTS, _NEW_TOKENS)
            continue
        for tokens, ids, ours in _generate(engine):
            error = (ours - _at(exact, tokens, ids)).abs().max()
            assert error <= BOUND, f"In float32 a logprob is off by {error:.2g}."


def _bfloat16_ratio(engine, exact, rounded):
    """Our error over transformers' own. These are medians, since rounding may flip an expert."""
    our_errors, their_errors = [], []
    for tokens, ids, ours in _generate(engine):
        expected = _at(exact, tokens, ids)
        our_errors.append((ours - expected).abs())
        their_errors.append((_at(rounded, tokens, ids) - expected).abs())
    return (torch.cat(our_errors).median() / torch.cat(their_errors).median()).item()


def _generate(engine):
    """For each prompt: the tokens that were read, and each step's likeliest ids and logprobs."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=_TOP)
    prompts = [{"prompt_token_ids": prompt} for prompt in _PROMPTS]
    for result in engine.llm.generate(prompts, params, use_tqdm=False):
        [output] = result.outputs
        assert len(output.token_ids) == _NEW_TOKENS, f"A request ended with {output.finish_reason}."
        ids = [list(step)[:_TOP] for step in output.logprobs]
        logprobs = [[x.logprob for x in step.values()][:_TOP] for step in output.logprobs]
        tokens = [*result.prompt_token_ids, *output.token_ids[:-1]]
        yield tokens, torch.tensor(ids), torch.tensor(logprobs)


def _at(checkpoint, tokens, ids):
    return checkpoint.logprobs(tokens)[-_NEW_TOKENS:].gather(1, ids)


if __name__ == "__main__":
    opt_in_quietly("hpu")
    with tempfile.TemporaryDirectory() as folder:
        outcome = _run(deployments()[sys.argv[1]], Path(folder))
    print(json.dumps(dataclasses.asdict(outcome)))
