"""Makes an estimate from a dry run of the engine. Import it once vLLM is set to use our plugin."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.meter import Cost
from hpu_attn.tools.sizing import loads
from hpu_attn.tools.sizing.results import (
    MOST_TENSOR_RANKS,
    Cache,
    CardMemory,
    Estimate,
    Graphs,
    Sequences,
    StepCost,
)
from hpu_attn.vllm_plugin.probes.dry_run import DryRun, config_of, dry_run


def estimate(
    flags: list[str],
    profile: Profile,
    memory: int,
    contexts: Sequence[int] = (),
    batch_sizes: Sequence[int] = (),
) -> Estimate:
    """`flags` are those of `vllm serve`, and each card has `memory` bytes."""
    config = config_of(flags, profile)
    _checked(contexts, config.model_config.max_model_len)
    with dry_run(config, profile, memory) as run:
        found = _outline(run, profile, memory)
        if found.fits:
            longest = run.limits.max_model_len  # With --max-model-len auto it is known only now.
            usual = [*(x for x in loads.CONTEXTS if x < longest), longest]
            contexts = _checked(contexts, longest) or usual
            sizes = batch_sizes or loads.BATCH_SIZES
            typical = loads.typical_loads(run.limits, run.windows, contexts, sizes)
            steps = [*_steps(run, typical, profile)]
            return replace(
                found, cache=_cache(run, contexts), graphs=_graphs(run, profile), steps=steps
            )
    heads = config.model_config.model_arch_config.total_num_attention_heads
    smallest = _smallest_that_fits(flags, profile, found, heads)
    return replace(found, smallest_tensor_parallel_size=smallest)


def _checked(contexts: Sequence[int], longest: int) -> list[int]:
    if contexts and max(contexts) > longest:
        raise InputError(f"A context of {max(contexts)} is longer than --max-model-len {longest}.")
    return sorted(set(contexts))


def _smallest_that_fits(
    flags: list[str], profile: Profile, tried: Estimate, heads: int
) -> int | None:
    memory, first = tried.memory[0].total, tried.tensor_parallel_size
    whole = max(card.weights for card in tried.memory)  # A stage's ranks hold at least this much.
    for ranks in range(first + 1, min(heads, MOST_TENSOR_RANKS) + 1):
        if heads % ranks or whole > memory * ranks:
            continue
        try:
            with dry_run(config_of(flags, profile, ranks), profile, memory) as run:
                if not run.shortage:
                    return ranks
        except ValueError:  # Serving would refuse to divide the model in this way.
            continue
    return None


def _outline(run: DryRun, profile: Profile, memory: int) -> Estimate:
    model, ranks = run.config.model_config, run.config.parallel_config
    return Estimate(
        model.model,
        model.architectures[0],
        _name_of(model.dtype),
        model.quantization,
        profile.name,
        profile.bandwidth_gb_s,
        ranks.tensor_parallel_size,
        ranks.pipeline_parallel_size,
        model.max_model_len,
        run.config.scheduler_config.max_num_seqs,
        run.config.scheduler_config.max_num_batched_tokens,
        [CardMemory(memory, *stage.shares()) for stage in run.stages],
        run.shortage,
    )


def _cache(run: DryRun, contexts: Sequence[int]) -> Cache:
    limits, windows, logged = run.limits, run.windows, run.config.cache_config
    sequences = [
        Sequences(
            x, loads.sequences_in_cache(x, limits, windows), loads.most_running(x, limits, windows)
        )
        for x in contexts
    ]
    return Cache(
        limits.num_blocks,
        limits.block_size,
        _name_of(run.stages[0].options.cache_dtype),
        len(windows),
        logged.kv_cache_size_tokens,
        logged.kv_cache_max_concurrency,
        sequences,
    )


def _graphs(run: DryRun, profile: Profile) -> Graphs:
    last = run.stages[-1]  # It has the sampler's too.
    buckets = last.runner.buckets
    decode, prompt = (len(buckets.decode), len(buckets.prompt)) if buckets else (0, 0)
    others = last.card.graphs.warmed - decode - prompt
    seconds = (decode + prompt) * profile.seconds_per_graph
    return Graphs(decode, prompt, others, last.captures, seconds)


def _steps(run: DryRun, typical: Iterable[loads.Load], profile: Profile) -> Iterator[StepCost]:
    runner, running = run.stages[0].runner, list[str]()
    for load in typical:
        cost, before = Cost(), Counter(runner.report()["counters"])
        for stage in run.stages:
            caches = stage.runner.caches
            from_lowest, first = caches.physical.argsort(), caches.widest.table
            step = load.step(run.windows, run.limits.block_size, first, from_lowest, running)
            cost.add(stage.count(step))
        counted, running = Counter(runner.report()["counters"]) - before, step.request_ids
        path = next((path for path in ("contiguous", "gather") if counted[path]), None)
        yield StepCost(
            "decode" if path else "prompt",
            load.sequences,
            load.length,
            load.shared,
            counted["tokens"],
            path,
            path and runner.report()["reason"],
            counted["forward_passes"],
            counted["tokens"] + counted["padding_tokens"],
            counted["blocks_in_use"] or None,
            counted["blocks_read"] or None,
            cost.bytes_by_kind["weights"],
            cost.bytes_by_kind["cache"],
            cost.bytes_moved,
            cost.multiplications,
            counted["tokens"] * profile.bandwidth_gb_s * 1e9 / cost.bytes_moved,
        )


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
