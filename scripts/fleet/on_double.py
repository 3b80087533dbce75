"""Serves a deployment's tiny model on the double of a Gaudi 2, beside transformers.

The runtime's mode is fixed for a process, so each deployment gets one.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from hpu_attn.vllm_plugin.launch import offline_engine, opt_in_quietly
from scripts.fleet import pooling
from scripts.fleet.checkpoints import save_config, tiny_checkpoint, tiny_config
from scripts.fleet.images import TINY_POSITIONS, image_arguments, image_prompts
from scripts.fleet.table import deployments
from scripts.sweep.sizes import POSITIONS
from scripts.sweep.trial import BOUND, Outcome, outcome_of
from tests.doubles.processes import STARTUP, run_python
from tests.models import random_prompts

# They follow the deployment's flags, so that a short prompt has several blocks and chunks.
_TINY_FLAGS = ["--max-num-batched-tokens=32", "--max-num-seqs=4", "--block-size=8"]
_PROMPTS = [{"prompt_token_ids": tokens} for tokens in random_prompts([1, 9, 22], shared=17)]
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
    folder = save_config(row, tiny_config(row), home / "config")
    parsed = engine_arguments([folder, *row.serve_flags(ranks), *_tiny_flags(row)])
    arguments = _changed(parsed, engine_arguments([folder]))
    try:
        parsed.create_engine_config()  # A model that is refused here needs no weights.
    except ValueError as error:
        return outcome_of(error)

    prompts = [*_PROMPTS, *image_prompts(row)]
    exact = tiny_checkpoint(row, home / "float32", ranks, torch.float32)
    rounded = tiny_checkpoint(row, home / "bfloat16", ranks, torch.bfloat16)
    check_float32 = pooling.check_float32 if row.pools else _check_float32
    bfloat16_ratio = pooling.bfloat16_ratio if row.pools else _bfloat16_ratio
    try:
        if row.weights != "MXFP4":  # A Gaudi's operator for it has only bfloat16.
            with offline_engine(exact.folder, "hpu", **arguments, dtype="float32") as engine:
                check_float32(engine, prompts, exact)
        with offline_engine(exact.folder, "hpu", **arguments, dtype="bfloat16") as engine:
            ratio = bfloat16_ratio(engine, prompts, exact, rounded)
    except AssertionError as error:
        return Outcome("wrong", str(error))
    except ValueError as error:
        return outcome_of(error)
    return Outcome("served" if ratio <= _MOST_BFLOAT16_RATIO else "wrong", f"{ratio:.2f}")


def _tiny_flags(row):
    if row.pools:  # It needs a tokenizer, and the fleet takes each input whole.
        length = TINY_POSITIONS if row.images else POSITIONS
        return [*_TINY_FLAGS, f"--max-model-len={length}", f"--max-num-batched-tokens={length}"]
    if not row.images:
        return [*_TINY_FLAGS, f"--max-model-len={POSITIONS}", "--skip-tokenizer-init"]
    flags = [*_TINY_FLAGS, f"--max-model-len={TINY_POSITIONS}"]
    if row.model.type == "gemma4":  # A step has to hold the tokens of an image.
        flags.append("--max-num-batched-tokens=80")
    return flags


def _changed(parsed, defaults):
    """The arguments of vllm.LLM that the flags stand for."""
    names = (field.name for field in dataclasses.fields(parsed))
    return {x: getattr(parsed, x) for x in names if getattr(parsed, x) != getattr(defaults, x)}


class _Answer(NamedTuple):
    prompt: list
    output: list
    logprobs: list  # as vLLM gives them, for each token of the output
    pictures: dict  # the arguments that give transformers the prompt's images

    def likeliest(self):
        return torch.tensor([[x.logprob for x in step.values()][:_TOP] for step in self.logprobs])

    def according_to(self, checkpoint):
        """Give the checkpoint's logprobs of those likeliest tokens."""
        ids = torch.tensor([list(step)[:_TOP] for step in self.logprobs])
        logprobs = checkpoint.logprobs([*self.prompt, *self.output[:-1]], **self.pictures)
        return logprobs[-_NEW_TOKENS:].gather(1, ids)


def _check_float32(engine, prompts, exact):
    for _ in range(2):  # The second time, the prompts' blocks are cached.
        for answer in _generate(engine, prompts, exact.folder):
            if hasattr(exact, "check_output"):  # It tries both roundings of FP8 numbers near a tie.
                exact.check_output(answer.prompt, answer.output, answer.logprobs, **answer.pictures)
                continue
            error = (answer.likeliest() - answer.according_to(exact)).abs().max()
            assert error <= BOUND, f"In float32 a logprob is off by {error:.2g}."


def _bfloat16_ratio(engine, prompts, exact, rounded):
    """Our error over transformers' own. These are medians, since rounding may flip an expert."""
    our_errors, their_errors = [], []
    for answer in _generate(engine, prompts, exact.folder):
        expected = answer.according_to(exact)
        our_errors.append((answer.likeliest() - expected).abs())
        their_errors.append((answer.according_to(rounded) - expected).abs())
    return (torch.cat(our_errors).median() / torch.cat(their_errors).median()).item()


def _generate(engine, prompts, folder):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=_TOP)
    results = engine.llm.generate(prompts, params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        assert len(output.token_ids) == _NEW_TOKENS, f"A request ended with {output.finish_reason}."
        tokens = [*result.prompt_token_ids, *output.token_ids[:-1]]
        pictures = image_arguments(folder, prompt, tokens)
        yield _Answer(result.prompt_token_ids, list(output.token_ids), output.logprobs, pictures)


if __name__ == "__main__":
    opt_in_quietly("hpu")
    with tempfile.TemporaryDirectory() as folder:
        outcome = _run(deployments()[sys.argv[1]], Path(folder))
    print(json.dumps(dataclasses.asdict(outcome)))
