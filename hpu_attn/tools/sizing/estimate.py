"""Makes an estimate from a dry run of the engine. Import it once vLLM is set to use our plugin."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.planning.shapes import Workload
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.meter import Cost
from hpu_attn.tools.sizing import loads
from hpu_attn.tools.sizing.latency import StagePlanning, StepTimer
from hpu_attn.tools.sizing.results import (
    MOST_TENSOR_RANKS,
    Cache,
    CardMemory,
    Estimate,
    Form,
    Graphs,
    Images,
    Latency,
    Sequences,
    StepCost,
)
from hpu_attn.vllm_plugin.probes.dry_run import DryRun, config_of, dry_run
from hpu_attn.vllm_plugin.translation.four_bit import four_bit_format
from hpu_attn.vllm_plugin.translation.pooling import task_of
from hpu_attn.vllm_plugin.translation.replicas import replica_count

_FP8_WEIGHTS = "--quantization fp8"
_FP8_CACHE = "--kv-cache-dtype fp8"


def estimate(
    flags: list[str],
    profile: Profile,
    memory: int,
    contexts: Sequence[int] = (),
    batch_sizes: Sequence[int] = (),
) -> Estimate:
    """`flags` are those of `vllm serve`, and each card has `memory` bytes."""
    config = config_of(flags, profile)
    _check_contexts(contexts, config.model_config.max_model_len)
    forms = []
    generates = config.model_config.runner_type == "generate"
    if generates and four_bit_format(config.model_config) == "mxfp4":
        context = min(contexts or loads.CONTEXTS)
        for quantization in ("mxfp4", "fp8"):
            chosen = [*flags, f"--quantization={quantization}"]
            with dry_run(config_of(chosen, profile), profile, memory) as run:
                forms.append(_form(run, context, batch_sizes or loads.BATCH_SIZES))
    with dry_run(config, profile, memory) as run:
        outline = replace(_outline(run, profile, memory), forms=forms)
        if outline.fits:
            return _with_details(outline, run, profile, contexts, batch_sizes)
        has_fp8_cache = run.stages[0].options.cache_dtype == FP8
    heads = config.model_config.model_arch_config.total_num_attention_heads
    smallest = _smallest_that_fits(flags, profile, outline, heads)
    fp8_flags = _fp8_flags_that_fit(flags, profile, outline, has_fp8_cache)
    return replace(outline, smallest_tensor_parallel_size=smallest, fp8_flags_that_fit=fp8_flags)


def planning_of(run: DryRun) -> list[StagePlanning]:
    return [
        StagePlanning(
            time=stage.runner.time,
            contiguous=stage.options.settings.contiguous,
            buckets=stage.runner.buckets,
            workload=run.limits.workload,
        )
        for stage in run.stages
    ]


def _form(run: DryRun, context: int, batch_sizes: Sequence[int]) -> Form:
    model = run.config.model_config
    context = min(context, model.max_model_len)
    weights = max(stage.shares().weights for stage in run.stages)
    if run.shortage:
        return Form(model.quantization, weights, None, context, {})
    timer = StepTimer(planning_of(run), run.limits.longest_chunk)
    most = loads.most_running(context, run.limits, run.windows)
    decode_ms = {
        size: timer.step(loads.Load(size, context)) for size in batch_sizes if size <= most
    }
    tokens = run.config.cache_config.kv_cache_size_tokens
    return Form(model.quantization, weights, tokens, context, decode_ms)


def _check_contexts(contexts: Sequence[int], longest: int) -> None:
    if contexts and max(contexts) > longest:
        raise InputError(f"A context of {max(contexts)} is longer than --max-model-len {longest}.")


def _smallest_that_fits(
    flags: list[str], profile: Profile, tried: Estimate, heads: int
) -> int | None:
    """Find the smallest tensor-parallel size that fits, above the one that was `tried`."""
    memory = tried.memory[0].total
    least_weights = max(
        card.weights + card.tower for card in tried.memory
    )  # of a stage, over all its ranks
    for ranks in range(tried.tensor_parallel_size + 1, min(heads, MOST_TENSOR_RANKS) + 1):
        if heads % ranks or least_weights > memory * ranks:
            continue
        if _fits(flags, profile, memory, ranks):
            return ranks
    return None


def _fp8_flags_that_fit(
    flags: list[str], profile: Profile, tried: Estimate, has_fp8_cache: bool
) -> list[str]:
    """Try FP8 weights and an FP8 cache on the same cards, and both if neither is enough."""
    if profile.fp8_max is None:
        return []
    memory = tried.memory[0].total
    offers = []
    if not tried.quantization:
        offers.append(_FP8_WEIGHTS)
    if not has_fp8_cache:
        offers.append(_FP8_CACHE)
    enough = [offer for offer in offers if _fits([*flags, *offer.split()], profile, memory)]
    if enough or len(offers) < 2:
        return enough
    both = " ".join(offers)
    return [both] if _fits([*flags, *both.split()], profile, memory) else []


def _fits(flags: list[str], profile: Profile, memory: int, tensor_ranks: int | None = None) -> bool:
    try:
        with dry_run(config_of(flags, profile, tensor_ranks), profile, memory) as run:
            return not run.shortage
    except ValueError:  # Serving would refuse to divide or to convert the model in this way.
        return False


def _outline(run: DryRun, profile: Profile, memory: int) -> Estimate:
    """Gather what is known even of a model that does not fit."""
    model = run.config.model_config
    parallel = run.config.parallel_config
    scheduler = run.config.scheduler_config
    return Estimate(
        model=model.model,
        architecture=model.architectures[0],
        dtype=_name_of(model.dtype),
        quantization=model.quantization,
        profile=profile.name,
        bandwidth_gb_s=profile.bandwidth_gb_s,
        tensor_parallel_size=parallel.tensor_parallel_size,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        max_model_len=model.max_model_len,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        memory=[CardMemory(total=memory, **stage.shares()._asdict()) for stage in run.stages],
        shortage=run.shortage,
        task=task_of(model),
        data_parallel_size=replica_count(run.config),
    )


def _with_details(
    outline: Estimate,
    run: DryRun,
    profile: Profile,
    contexts: Sequence[int],
    batch_sizes: Sequence[int],
) -> Estimate:
    """Add the cache, the graphs, the typical steps and the latencies of a model that fits."""
    longest = run.limits.max_model_len
    _check_contexts(contexts, longest)  # With --max-model-len auto, it is known only now.
    generates = run.limits.workload is Workload.GENERATION
    if not contexts:
        usual = loads.CONTEXTS if generates else loads.INPUT_LENGTHS
        contexts = [min(context, longest) for context in usual] + [longest]
    contexts = sorted(set(contexts))
    batch_sizes = batch_sizes or loads.BATCH_SIZES
    loads_of = loads.typical_loads if generates else loads.pooling_loads
    typical = loads_of(run.limits, run.windows, contexts, batch_sizes)
    image_sizes = run.stages[0].image_sizes()
    images = Images(**image_sizes._asdict()) if image_sizes else None
    return replace(
        outline,
        cache=_cache(run, contexts) if run.windows else None,
        graphs=_graphs(run, images),
        images=images,
        steps=_step_costs(run, typical, profile),
        latencies=[_latency(run, context) for context in contexts],
    )


def _latency(run: DryRun, context: int) -> Latency:
    timer = StepTimer(planning_of(run), run.limits.longest_chunk, run.chunk_unit)
    first_token_ms = timer.first_token(context)
    between_tokens_ms = None
    if run.limits.workload is Workload.GENERATION:
        between_tokens_ms = timer.step(loads.Load(1, context))
    return Latency(context, first_token_ms, between_tokens_ms)


def _cache(run: DryRun, contexts: Sequence[int]) -> Cache:
    sequences = [
        Sequences(
            context=context,
            in_cache=loads.sequences_in_cache(context, run.limits, run.windows),
            running=loads.most_running(context, run.limits, run.windows),
        )
        for context in contexts
    ]
    return Cache(
        blocks=run.limits.num_blocks,
        block_size=run.limits.block_size,
        dtype=_name_of(run.stages[0].options.cache_dtype),
        block_tables=len(run.windows),
        tokens=run.config.cache_config.kv_cache_size_tokens,
        concurrency=run.config.cache_config.kv_cache_max_concurrency,
        sequences=sequences,
    )


def _graphs(run: DryRun, images: Images | None) -> Graphs:
    last_stage = run.stages[-1]  # It has the sampler's graphs too.
    buckets = last_stage.runner.buckets
    decode = buckets.decode_graphs if buckets else 0
    prompt = buckets.prompt_graphs if buckets else 0
    passes = decode + prompt - len(buckets.parts) if buckets else 0
    of_tower = images.buckets if images else 0
    if len(run.stages) == 1:  # The tower is on the first.
        passes += of_tower
    return Graphs(
        decode=decode,
        prompt=prompt,
        others=last_stage.card.graphs.warmed - passes,
        captured=last_stage.captures,
        warm_up_seconds=last_stage.runner.time.card.warm_up(decode + prompt + of_tower),
    )


def _step_costs(run: DryRun, typical: Iterable[loads.Load], profile: Profile) -> list[StepCost]:
    """Run each load through all stages. Its step also finishes the requests of the one before."""
    first_runner = run.stages[0].runner
    timer = StepTimer(planning_of(run), run.limits.longest_chunk)
    costs = []
    finished: list[str] = []
    for load in typical:
        counted_before = Counter(first_runner.report()["counters"])
        cost = Cost()
        for stage in run.stages:
            caches = stage.runner.caches
            step = load.step(
                run.windows,
                run.limits.block_size,
                first_table=caches.widest.table,
                block_ids=caches.physical.argsort(),  # The lowest physical blocks come first.
                finished=finished,
            )
            cost.add(stage.count(step))
        finished = load.request_ids
        report = first_runner.report()
        counted = Counter(report["counters"]) - counted_before
        costs.append(_step_cost(load, cost, counted, report["reason"], profile, timer.step(load)))
    return costs


def _step_cost(
    load: loads.Load,
    cost: Cost,
    counted: Counter[str],
    reason: str,
    profile: Profile,
    expected_ms: float,
) -> StepCost:
    """`counted` is what the step added to the engine's counters."""
    path = next((path for path in ("contiguous", "gather") if counted[path]), None)
    tokens = counted["tokens"]
    return StepCost(
        kind="decode" if path else "prompt",
        sequences=load.sequences,
        context=load.length,
        shared_context=load.shared,
        tokens=tokens,
        path=path,
        reason=reason if path else None,
        forward_passes=counted["forward_passes"],
        padded_tokens=tokens + counted["padding_tokens"],
        blocks_in_use=counted["blocks_in_use"] or None,
        blocks_read=counted["blocks_read"] or None,
        weight_bytes=cost.bytes_by_kind["weights"],
        cache_bytes=cost.bytes_by_kind["cache"],
        total_bytes=cost.bytes_moved,
        multiplications=cost.multiplications,
        ceiling_tokens_per_second=tokens * profile.bandwidth_gb_s * 1e9 / cost.bytes_moved,
        expected_ms=expected_ms,
    )


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
