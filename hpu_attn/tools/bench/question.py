"""The sweep's cases: a user's own model and sizes, or else the usual ones."""

from dataclasses import dataclass, replace
from itertools import product

from hpu_attn.config.errors import InputError
from hpu_attn.tools.bench.cases import DTYPES, MODELS, Case, Model

# Under vLLM the engine keeps the span within so many times the blocks in use.
SERVED_SPAN = 1.1
_SPANS = (SERVED_SPAN, 1.25, 1.5, 2.0, 3.0)
_MOST_BLOCKS = 2**20


@dataclass(frozen=True)
class Question:
    """Gather or contiguous, for this model? Sizes that are not given depend on the device."""

    model: Model
    dtype: str
    block_size: int
    batch_sizes: tuple[int, ...] = ()
    contexts: tuple[int, ...] = ()


def sweep_cases(on_cpu: bool, quick: bool = False, question: Question | None = None) -> list[Case]:
    """Each model and dtype begins with its central case, which the plots rely on."""
    if question:
        return _asked(question, on_cpu, quick)
    changes: dict[str, tuple] = {
        "batch": (1, 64) if on_cpu else (1, 16, 128, 256),
        "context": (256, 4096) if on_cpu else (256, 1024, 8192),
    }
    base = Case() if on_cpu else Case(batch=64, context=2048)
    if quick:
        base = Case(batch=2, context=256)
        changes = {"batch": (1,)}
    cases = []
    for model, dtype in product(list(MODELS)[: 1 if quick else None], DTYPES):
        centre = replace(base, model=model, dtype=dtype)
        cases += _around(centre, quick)
        cases += [replace(centre, **{key: x}) for key, values in changes.items() for x in values]
    return cases


def check_memory(cases: list[Case], free: int) -> None:
    """A case holds its cache, the dense KV of its rivals, and copies of both on the way."""

    def needed(case: Case) -> int:
        dense = case.kv_bytes * (2 if case.dtype == "fp8" else 1)
        return case.span * case.block_size * case.token_bytes + 3 * dense

    if needed(largest := max(cases, key=needed)) > free:
        raise InputError(
            f"Batch {largest.batch} at context {largest.context} needs about "
            f"{needed(largest) / 2**30:.1f} GiB to measure, but {free / 2**30:.1f} GiB are free. "
            "Lower --batch-sizes or --contexts, or use --estimate."
        )


def _asked(question: Question, on_cpu: bool, quick: bool) -> list[Case]:
    """Every batch size with every context, on a compact cache and on one as it is served."""
    usual = ((1, 8, 32), (512, 2048)) if on_cpu else ((1, 32, 128), (1024, 4096, 8192))
    sizes, lengths = ((2,), (256,)) if quick else usual
    batches = sorted(question.batch_sizes or sizes)
    # Only the blocks within a window are read.
    contexts = sorted(min(x, question.model.window or x) for x in question.contexts or lengths)
    base = Case(question.model, question.dtype, block_size=question.block_size)
    grid = [replace(base, batch=b, context=c) for b, c in product(batches, contexts)]
    if (largest := grid[-1]).distinct_blocks > _MOST_BLOCKS:
        raise InputError(
            f"Batch {largest.batch} at context {largest.context} reads {largest.distinct_blocks} "
            f"blocks, more than the limit of {_MOST_BLOCKS}. Lower --batch-sizes or --contexts."
        )
    centre = replace(base, batch=batches[len(batches) // 2], context=contexts[len(contexts) // 2])
    cases = _around(centre, quick)
    cases += [replace(case, fragmentation=span) for case in grid for span in (1.0, SERVED_SPAN)]
    # In a small case, several spans come to the same blocks.
    return list({tuple(case.described().values()): case for case in cases}.values())


def _around(centre: Case, quick: bool) -> list[Case]:
    spans = [replace(centre, fragmentation=span) for span in ((2.0,) if quick else _SPANS)]
    return [centre, *spans, *[replace(centre, shared=0.5)] * (centre.batch > 1)]
