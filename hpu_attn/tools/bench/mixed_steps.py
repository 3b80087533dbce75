"""A step of decodes and a prompt through the engine: from one whole graph, and cut at attention."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.planning.batch import Batch, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.attention.reference import dense_attention
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from hpu_attn.device.graphs import graph_set
from hpu_attn.engine.options import Options
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplerConfig, SamplingParams
from hpu_attn.engine.step import NewRequest, Step
from hpu_attn.tools.bench.cases import BLOCK_SIZE, MODELS, Model
from hpu_attn.tools.bench.harness import Harness, check_result
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.synthetic_model import (
    VOCABULARY,
    Architecture,
    HostWeights,
    SyntheticModel,
    run_layer,
)

_TOLERANCE = 0.05  # Each layer rounds to bfloat16, and on a card so do the logits.
_PROMPT_TOKENS_CHECKED = 32  # on the host; the two passes are held against each other in all
# Cached keys and values are so large that attention weighs as much as the rest of a layer.
_KEY_DEVIATION = 1.5
_VALUE_DEVIATION = 8


@dataclass(frozen=True)
class MixedStep:
    """Its sequences lie in the cache in their order, with the decodes first."""

    architecture: Architecture
    decodes: int
    context: int  # of each decode, with its new token; a whole number of blocks
    prompt: int

    @property
    def tokens(self) -> int:
        return self.decodes + self.prompt

    @property
    def decode_blocks(self) -> int:
        return self.decodes * self.context // BLOCK_SIZE

    @cached_property
    def batch(self) -> Batch:
        seq_lens = np.array([self.context] * self.decodes + [self.prompt])
        return Batch.compact(seq_lens, np.array([1] * self.decodes + [self.prompt]), BLOCK_SIZE)

    @cached_property
    def token_ids(self) -> list[int]:
        return np.random.default_rng(0).integers(VOCABULARY, size=self.tokens).tolist()

    @cached_property
    def cached(self) -> tuple[Tensor, Tensor]:
        """The decodes' keys and values, which all layers hold alike: [slots, kv_heads, size]."""
        heads = self.architecture.attention
        shape = (2, self.decodes * self.context, heads.kv_heads, heads.head_size)
        keys, values = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        return (keys * _KEY_DEVIATION).bfloat16(), (values * _VALUE_DEVIATION).bfloat16()


def steps(harness: Harness) -> Iterator[Row]:
    """A mixed step through the engine, whole and cut, beside the model's estimates."""
    cases = _cases(harness)
    weights = HostWeights.random(cases[0].architecture)
    for case in cases:
        with _expecting_compilations():
            row = _timed(harness, case, weights)
        yield row


def _timed(harness: Harness, case: MixedStep, weights: HostWeights) -> Row:
    expected = _expected_states(case, weights)
    rivals = {}
    estimates = {}
    results = {}
    for name, is_cut in (("whole", False), ("cut", True)):
        runner = _runner(harness, case, weights, is_cut)
        estimates[name] = _estimate(runner, case, is_cut)
        rivals[name] = _started(runner, case)
        results[name] = runner.passes.results["hidden_states"].cpu()[: case.tokens].float()
        check_result(f"The {name} pass", results[name][: len(expected)], expected, _TOLERANCE)
    check_result("Beside the whole pass, the cut", results["cut"], results["whole"], _TOLERANCE)
    described = {
        "model": case.architecture.attention.name,
        "layers": case.architecture.layers,
        "decodes": case.decodes,
        "context": case.context,
        "prompt": case.prompt,
    }
    ms = harness.race(rivals, queued=harness.queue_length)
    return Row.with_ratios(described, ms, "cut/whole").with_estimates(estimates)


def _cases(harness: Harness) -> list[MixedStep]:
    """In the shorter step the launches weigh most, and in the longer the arithmetic."""
    if harness.quick:
        tiny = Architecture(Model("tiny", 4, 2, 32), inner=256, layers=2)
        return [MixedStep(tiny, decodes=2, context=256, prompt=62)]
    if harness.on_cpu:
        small = Architecture(MODELS["smollm2-135m"], inner=1536, layers=8)
        return [MixedStep(small, decodes=16, context=512, prompt=prompt) for prompt in (48, 496)]
    large = Architecture(MODELS["llama3-8b"], inner=14336, layers=8)
    return [MixedStep(large, decodes=64, context=1024, prompt=prompt) for prompt in (192, 1984)]


def _runner(harness: Harness, case: MixedStep, weights: HostWeights, is_cut: bool) -> Runner:
    """Make an engine whose buckets hold the step without padding, and fill its caches."""
    settings = Settings.from_env()
    contiguous = settings.contiguous
    if contiguous is None:
        contiguous = harness.profile.prefers_contiguous
    limits = Limits(
        max_num_seqs=case.decodes + 1,
        max_model_len=max(case.context, case.prompt) + 1,
        max_num_batched_tokens=case.tokens,
        num_blocks=case.decode_blocks + ceil_div(case.prompt, BLOCK_SIZE),
        block_size=BLOCK_SIZE,
        shared_blocks=False,
    )
    with TemporaryDirectory() as folder:
        file = Path(folder, "buckets.json")
        file.write_text(Listed(BLOCK_SIZE, _buckets(case, contiguous, is_cut)).text())
        # Only this step's graphs are compiled, as it first runs, and no block is moved.
        settings = replace(
            settings,
            bucket_file=str(file),
            bucketing=True,
            contiguous=contiguous,
            defrag=False,
            skip_warmup=True,
            full_warmup=False,
            record_steps=None,
            decode_graphs=None,
            prompt_graphs=None,
        )
        options = Options.of(harness.device, settings, torch.bfloat16, prefix_caching=False)
        model = SyntheticModel(case.architecture, weights, options)
        runner = Runner(model, options, limits, SamplerConfig(VOCABULARY, limits.max_num_seqs))
    runner.warm_up(harness.device.memory.state().free // 4)
    keys, values = (stored.to(harness.device.torch_device) for stored in case.cached)
    for cache in runner.caches.by_layer.values():
        assert isinstance(cache, KVCache)
        cache.write(keys, values, np.arange(len(keys)))
    return runner


def _buckets(case: MixedStep, contiguous: bool, is_cut: bool) -> Buckets:
    decode = DecodeShape(case.decodes, sliced=0, gathered=case.decode_blocks)
    if contiguous:
        decode = DecodeShape(case.decodes, sliced=case.decode_blocks, gathered=0)
    prompt = PrefillShape(rows=1, queries=case.prompt, context=0)
    return Buckets(
        mixed=[] if is_cut else [PassShape(case.tokens, (decode, prompt))],
        cut=[PassShape(case.tokens)],
        decode_parts=[decode],
        prompt_parts=[prompt],
    )


def _estimate(runner: Runner, case: MixedStep, is_cut: bool) -> float:
    """Return the model's seconds for the pass that the runner's planner chooses."""
    planner = Planner(runner.time, None, runner.buckets)
    plan = planner.plan(case.batch, decoding=np.arange(case.decodes + 1) < case.decodes)
    assert plan.bucket is not None
    if plan.bucket.is_cut != is_cut:
        raise InputError(
            f"With this profile the planner runs the step as a {plan.bucket}, so the other kind "
            "of pass cannot be timed. Check that its launch_us is above 0."
        )
    return runner.time.of_pass(plan.bucket, [part.shape for part in plan.parts])


def _started(runner: Runner, case: MixedStep) -> Callable[[], None]:
    """Admit the requests and run their step. The result plans and runs that step again."""
    batch = case.batch
    request_ids = [str(i) for i in range(case.decodes + 1)]
    again = Step(request_ids, batch.context_lens, batch.query_lens)
    greedy = SamplingParams(temperature=0)
    new = {}
    histories = {}
    block_tables = {}
    blocks_each = case.context // BLOCK_SIZE
    for i, name in enumerate(request_ids[:-1]):
        new[name] = NewRequest(greedy, prompt_len=case.context - 1)
        histories[name] = [case.token_ids[i]] * case.context
        block_tables[name] = [range(i * blocks_each, (i + 1) * blocks_each)]
    name = request_ids[-1]
    new[name] = NewRequest(greedy, prompt_len=case.prompt)
    histories[name] = case.token_ids[case.decodes :]
    block_tables[name] = [range(case.decode_blocks, len(batch.blocks))]

    def run(step: Step = again) -> None:
        runner.prepare(step)
        runner.forward()

    run(replace(again, new=new, histories=histories, block_tables=block_tables))
    run()
    return run


@contextmanager
def _expecting_compilations() -> Iterator[None]:
    """Hold back the warning that a graph is compiled after warm-up."""

    def is_unexpected(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Compiling after warm-up")

    graph_set.logger.addFilter(is_unexpected)
    try:
        yield
    finally:
        graph_set.logger.removeFilter(is_unexpected)


def _expected_states(case: MixedStep, weights: HostWeights) -> Tensor:
    """Work out the last hidden states of the decodes and of the prompt's start, on the host."""
    keys, values = (stored.unflatten(0, (case.decodes, -1)) for stored in case.cached)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = []
        for i in range(case.decodes):
            new = slice(i, i + 1)
            seen_keys = torch.cat([keys[i, :-1], key[new]])
            seen_values = torch.cat([values[i, :-1], value[new]])
            outputs.append(dense_attention(query[new], seen_keys, seen_values))
        prompt = slice(case.decodes, None)
        outputs.append(dense_attention(query[prompt], key[prompt], value[prompt]))
        return torch.cat(outputs).float()

    layer = weights.layer.to(torch.float32)
    hidden = weights.embeddings[case.token_ids[: case.decodes + _PROMPT_TOKENS_CHECKED]].float()
    for _ in range(case.architecture.layers):
        hidden = run_layer(hidden, layer, case.architecture.attention, attend, has_fused_norm=False)
    return hidden
