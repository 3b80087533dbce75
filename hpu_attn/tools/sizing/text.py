"""An estimate as text."""

from hpu_attn.tools.bench.table import grid
from hpu_attn.tools.sizing.results import (
    LABEL,
    MOST_TENSOR_RANKS,
    Cache,
    Estimate,
    Form,
    Graphs,
    Images,
    Latency,
    StepCost,
)

_Row = dict[str, str | int]
_CARDS_IN_A_SERVER = 8
_SHARES = {
    "weights": "weights",
    "tower": "tower",
    "largest_step": "largest step",
    "graphs": "graphs",
    "cache": "KV cache",
    "encoder_cache": "encoder cache",
    "states": "states",
    "unused": "unused",
}
_OF_SOME_MODELS = ("tower", "cache", "encoder_cache", "states")


def as_text(found: Estimate) -> str:
    parts = [LABEL, deployment(found), "", verdict(found), _memory(found)]
    if found.cache:
        parts.append(_cache(found.cache))
    if found.graphs:
        parts += ["", _graphs(found.graphs)]
        if found.images:
            parts += ["", _images(found.images)]
        parts += [_latencies(found.latencies, found.graphs), *_steps(found)]
    if found.forms:
        parts.append(_forms(found.forms))
    return "\n".join(parts)


def deployment(found: Estimate) -> str:
    weights = f"{found.dtype}, {found.quantization} weights" if found.quantization else found.dtype
    stages = f", PP {found.pipeline_parallel_size}" if found.pipeline_parallel_size > 1 else ""
    return (
        f"{found.model} ({found.architecture}, {weights}) on {found.profile}, "
        f"TP {found.tensor_parallel_size}{stages}\n--max-model-len {found.max_model_len} "
        f"--max-num-seqs {found.max_num_seqs} "
        f"--max-num-batched-tokens {found.max_num_batched_tokens}{_replicas(found)}"
    )


def _replicas(found: Estimate) -> str:
    if found.data_parallel_size == 1:
        return ""
    cards = found.data_parallel_size * found.tensor_parallel_size * found.pipeline_parallel_size
    text = f"\n{found.data_parallel_size} replicas take {cards} cards. The figures are for one."
    if cards > _CARDS_IN_A_SERVER:
        text += f" All must be in one server, which has {_CARDS_IN_A_SERVER} cards."
    return text


def verdict(found: Estimate) -> str:
    if found.fits:
        return "It fits."
    if ranks := found.smallest_tensor_parallel_size:
        advice = f"The smallest --tensor-parallel-size that fits is {ranks}."
        if ranks * found.pipeline_parallel_size > _CARDS_IN_A_SERVER:
            advice += f" That is more than the {_CARDS_IN_A_SERVER} cards of one server."
    else:
        advice = (
            f"No --tensor-parallel-size up to {MOST_TENSOR_RANKS} fits. Try more pipeline stages "
            "or a lower --max-model-len."
        )
    if found.fp8_flags_that_fit:
        advice += f"\nIt fits these cards with {', or with '.join(found.fp8_flags_that_fit)}."
    return f"It does not fit. {found.shortage}\n{advice}"


def shares_of(found: Estimate) -> dict[str, str]:
    """Name the parts of a card's memory. A start that stops short finds only some of them."""
    if found.fits:
        return {
            share: name
            for share, name in _SHARES.items()
            if share not in _OF_SOME_MODELS or any(getattr(card, share) for card in found.memory)
        }
    first_card = found.memory[0]
    return {
        share: name
        for share, name in _SHARES.items()
        if share != "unused" and getattr(first_card, share)
    }


def _memory(found: Estimate) -> str:
    rows = []
    for stage, card in enumerate(found.memory):
        row: _Row = {"stage": stage} if len(found.memory) > 1 else {}
        for share, name in {"total": "total", **shares_of(found)}.items():
            row[name] = f"{getattr(card, share) / 2**30:,.2f}"
        rows.append(row)
    return _table("Memory of each card, in GiB", rows)


def _cache(cache: Cache) -> str:
    title = f"KV cache: {cache.blocks:,} blocks of {cache.block_size} tokens in {cache.dtype}"
    if cache.block_tables > 1:
        title += f", in {cache.block_tables} block tables. vLLM counts {cache.tokens:,} tokens"
    rows: list[_Row] = [
        {"context": fit.context, "sequences that fit": fit.in_cache, "that may run": fit.running}
        for fit in cache.sequences
    ]
    return _table(title, rows)


def _forms(forms: list[Form]) -> str:
    batch_sizes = sorted({size for form in forms for size in form.decode_ms})
    rows = []
    for form in forms:
        row: _Row = {
            "--quantization": form.quantization,
            "weights, GiB": f"{form.weights / 2**30:,.2f}",
            "cache, tokens": form.cache_tokens or "does not fit",
        }
        for size in batch_sizes:
            row[f"batch {size}"] = f"{form.decode_ms[size]:,.1f}" if size in form.decode_ms else "-"
        rows.append(row)
    title = (
        f"The experts' two forms, with the ms between tokens at a context of {forms[0].context:,}"
    )
    return _table(title, rows)


def _graphs(graphs: Graphs) -> str:
    if not (graphs.decode or graphs.prompt):
        return "Graphs: none, and steps are not padded to buckets."
    return (
        f"{'Graphs' if graphs.captured else 'Shapes that are warmed up, without graphs'}: "
        f"{graphs.decode} decode, {graphs.prompt} prompt and {graphs.others} small ones. "
        f"A first warm-up takes about {_duration(graphs.warm_up_seconds)}."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} seconds" if seconds < 90 else f"{seconds / 60:.0f} minutes"


def _images(images: Images) -> str:
    buckets = f", in {images.buckets} buckets" if images.buckets else ""
    return (
        f"Images: up to {images.most_tokens:,} tokens each{buckets}. The tower takes up to "
        f"{images.tower_peak / 2**30:,.2f} GiB while it runs. The encoder cache holds "
        f"{images.cache_tokens:,} tokens."
    )


def _latencies(latencies: list[Latency], graphs: Graphs) -> str:
    title = "Expected latency of one request alone, in ms"
    if not graphs.captured:
        title += ". Without graphs a Gaudi takes far longer than this"
    return _table(title, [_latency_row(latency) for latency in latencies])


def _latency_row(latency: Latency) -> _Row:
    if latency.between_tokens_ms is None:
        return {"input": latency.context, "to the result": f"{latency.first_token_ms:,.1f}"}
    return {
        "prompt": latency.context,
        "to the first token": f"{latency.first_token_ms:,.0f}",
        "between tokens": f"{latency.between_tokens_ms:,.1f}",
    }


def _steps(found: Estimate) -> list[str]:
    if found.task != "generate":
        title = "Steps of inputs: the GB that a card moves in one, and its ms"
        return [_table(title, [_pooling_row(step) for step in found.steps])]
    tables = []
    if decodes := [_decode_row(step) for step in found.steps if step.kind == "decode"]:
        title = "Decode steps: the GB that a card moves in one, and the ms between tokens"
        tables.append(_table(title, decodes))
    if prompts := [_prompt_row(step) for step in found.steps if step.kind == "prompt"]:
        tables.append(_table("Prompt steps", prompts))
    return tables


def _decode_row(step: StepCost) -> _Row:
    assert step.blocks_read
    assert step.blocks_in_use
    context = f"{step.context:,}"
    if step.shared_context:
        context += f" ({step.shared_context:,} shared)"
    return {
        "batch": step.sequences,
        "context": context,
        "path": str(step.path),
        "padded": step.padded_tokens,
        "blocks read/used": f"{step.blocks_read / step.blocks_in_use:.2f}",
        **_work(step),
    }


def _prompt_row(step: StepCost) -> _Row:
    return {
        "tokens": step.tokens,
        "after": step.context - step.tokens,
        "padded": step.padded_tokens,
        "TFLOP": f"{2 * step.multiplications / 1e12:,.2f}",
        **_work(step),
    }


def _pooling_row(step: StepCost) -> _Row:
    return {
        "inputs": step.sequences,
        "length": step.context,
        "tokens": step.tokens,
        "padded": step.padded_tokens,
        **_work(step),
    }


def _work(step: StepCost) -> _Row:
    return {
        "weights": f"{step.weight_bytes / 1e9:,.2f}",
        "KV": f"{step.cache_bytes / 1e9:,.2f}",
        "all": f"{step.total_bytes / 1e9:,.2f}",
        "ms": f"{step.expected_ms:,.1f}",
        "tokens/s": round(1e3 * step.tokens / step.expected_ms),
    }


def _table(title: str, rows: list[_Row]) -> str:
    texts = [{column: _text(value) for column, value in row.items()} for row in rows]
    return f"\n{title}\n\n{grid(list(rows[0]), texts)}"


def _text(value: str | int) -> str:
    return f"{value:,}" if isinstance(value, int) else value
