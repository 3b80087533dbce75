"""An estimate as text."""

from typing import Any

from hpu_attn.tools.bench.table import grid
from hpu_attn.tools.sizing.results import (
    LABEL,
    MOST_TENSOR_RANKS,
    Cache,
    Estimate,
    Graphs,
    StepCost,
)

_CARDS_IN_A_SERVER = 8
_SHARES = {
    "weights": "weights",
    "largest_step": "largest step",
    "graphs": "graphs",
    "cache": "KV cache",
    "unused": "unused",
}


def as_text(found: Estimate) -> str:
    parts = [LABEL, deployment(found), "", verdict(found), _memory(found)]
    if found.cache and found.graphs:
        parts += [_cache(found.cache), "", _graphs(found.graphs), *_steps(found)]
    return "\n".join(parts)


def deployment(found: Estimate) -> str:
    weights = f"{found.dtype}, {found.quantization} weights" if found.quantization else found.dtype
    stages = f", PP {found.pipeline_parallel_size}" * (found.pipeline_parallel_size > 1)
    return (
        f"{found.model} ({found.architecture}, {weights}) on {found.profile}, "
        f"TP {found.tensor_parallel_size}{stages}\n--max-model-len {found.max_model_len} "
        f"--max-num-seqs {found.max_num_seqs} "
        f"--max-num-batched-tokens {found.max_num_batched_tokens}"
    )


def verdict(found: Estimate) -> str:
    if found.fits:
        return "It fits."
    if ranks := found.smallest_tensor_parallel_size:
        advice = f"The smallest --tensor-parallel-size that fits is {ranks}."
        if ranks * found.pipeline_parallel_size > _CARDS_IN_A_SERVER:
            advice += f" That is more than the {_CARDS_IN_A_SERVER} cards of one server."
    else:
        advice = (
            f"No --tensor-parallel-size up to {MOST_TENSOR_RANKS} fits. Try more pipeline stages, "
            "FP8 weights, an FP8 cache or a lower --max-model-len."
        )
    return f"It does not fit. {found.shortage}\n{advice}"


def shares_of(found: Estimate) -> dict[str, str]:
    """The parts of a card's memory, and their names. A start that stops short finds only some."""
    return {
        share: name
        for share, name in _SHARES.items()
        if found.fits or (share != "unused" and getattr(found.memory[0], share))
    }


def _memory(found: Estimate) -> str:
    shares = {"total": "total", **shares_of(found)}
    rows = [
        ({"stage": stage} if len(found.memory) > 1 else {})
        | {name: f"{getattr(card, share) / 2**30:,.2f}" for share, name in shares.items()}
        for stage, card in enumerate(found.memory)
    ]
    return _table("Memory of each card, in GiB", rows)


def _cache(cache: Cache) -> str:
    tables = f", in {cache.block_tables} block tables" * (cache.block_tables > 1)
    title = f"KV cache: {cache.blocks:,} blocks of {cache.block_size} tokens in {cache.dtype}"
    rows = [
        {"context": x.context, "sequences that fit": x.in_cache, "that may run": x.running}
        for x in cache.sequences
    ]
    return _table(title + tables, rows)


def _graphs(graphs: Graphs) -> str:
    if not graphs.decode:
        return "Graphs: none, and steps are not padded to buckets."
    return (
        f"{'Graphs' if graphs.captured else 'Shapes that are warmed up, without graphs'}: "
        f"{graphs.decode} decode, {graphs.prompt} prompt and {graphs.others} small ones. "
        f"A first warm-up takes about {graphs.warm_up_seconds / 60:.0f} minutes."
    )


def _steps(found: Estimate) -> list[str]:
    decodes = [
        {
            "batch": x.sequences,
            "context": f"{x.context:,}"
            + f" ({x.shared_context:,} shared)" * bool(x.shared_context),
            "path": x.path,
            "padded": x.padded_tokens,
            "blocks read/used": f"{x.blocks_read / x.blocks_in_use:.2f}",
            **_work(x),
            "per sequence": round(x.ceiling_tokens_per_second / x.sequences),
        }
        for x in found.steps
        if x.blocks_read and x.blocks_in_use
    ]
    prompts = [
        {
            "tokens": x.tokens,
            "after": x.context - x.tokens,
            "padded": x.padded_tokens,
            "TFLOP": f"{2 * x.multiplications / 1e12:,.2f}",
            **_work(x),
        }
        for x in found.steps
        if x.kind == "prompt"
    ]
    ceiling = f"its ceiling in tokens/s at {found.bandwidth_gb_s:,g} GB/s"
    titles = {
        f"Decode steps: the GB that a card moves in one, and {ceiling}": decodes,
        "Prompt steps, which arithmetic will keep below their ceiling": prompts,
    }
    return [_table(title, rows) for title, rows in titles.items() if rows]


def _work(step: StepCost) -> dict[str, Any]:
    moved = {"weights": step.weight_bytes, "KV": step.cache_bytes, "all": step.total_bytes}
    in_gb = {name: f"{size / 1e9:,.2f}" for name, size in moved.items()}
    ceiling = round(step.ceiling_tokens_per_second)
    return {"passes": step.forward_passes, **in_gb, "ceiling": ceiling}


def _table(title: str, rows: list[dict[str, Any]]) -> str:
    cells = [{key: f"{x:,}" if isinstance(x, int) else x for key, x in row.items()} for row in rows]
    return f"\n{title}\n\n{grid([*rows[0]], cells)}"
