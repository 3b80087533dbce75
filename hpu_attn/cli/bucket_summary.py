"""A set of buckets, as `hpu-attn buckets` prints them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from hpu_attn.attention.buckets.listed import sizes_of_pass
from hpu_attn.attention.buckets.stored_limits import limits_as_json
from hpu_attn.attention.buckets.target import Target
from hpu_attn.attention.planning.decode import CONTIGUOUS, GATHER, DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape, blocks_of

_LEGEND = (
    "a+b is a sliced and b gathered blocks; s marks shared ones, which are read once for all rows."
)


class BucketSummary:
    def __init__(self, buckets: Buckets, target: Target) -> None:
        self._buckets = buckets
        self._limits = target.limits
        self._profile = target.time.card.profile
        self._warm_up_seconds = target.time.card.warm_up(buckets.num_graphs)
        self._layers = target.time.card.model.layers
        self._by_path = {
            path: shapes
            for path in (CONTIGUOUS, GATHER)
            if (shapes := [shape for shape in buckets.decode if shape.path == path])
        }

    def as_json(self) -> dict[str, object]:
        buckets = self._buckets
        by_kind: dict[str, object] = {
            path: self._sizes_of(shapes) for path, shapes in self._by_path.items()
        }
        by_kind["mixed"] = [sizes_of_pass(shape) for shape in buckets.mixed]
        by_kind["cut"] = [shape.tokens for shape in buckets.cut]
        by_kind["cut_decode"] = self._sizes_of(buckets.decode_parts)
        by_kind["prompt"] = self._sizes_of(buckets.prompt_parts)
        return {
            "profile": self._profile.name,
            "limits": limits_as_json(self._limits),
            "decode_graphs": buckets.decode_graphs,
            "prompt_graphs": buckets.prompt_graphs,
            "estimated_warm_up_seconds": self._warm_up_seconds,
            "buckets": by_kind,
        }

    def as_text(self) -> str:
        buckets = self._buckets
        lines = []
        for path, shapes in self._by_path.items():
            lines.append(f"{path}: {len(shapes)} graphs")
            lines += _part_lines(shapes)
        lines.append(f"mixed steps in one graph: {len(buckets.mixed)} graphs")
        lines += [_mixed_line(shape) for shape in sorted(buckets.mixed, key=lambda x: x.tokens)]
        lines.append(f"passes that are cut at attention: {len(buckets.cut)} graphs")
        lines.append(f"{', '.join(str(shape.tokens) for shape in buckets.cut):>9} tokens")
        lines.append(f"attention in those: {len(buckets.parts)} graphs")
        lines += _part_lines(buckets.parts)
        lines.append(
            f"\n{buckets.decode_graphs} decode and {buckets.prompt_graphs} prompt graphs. {_LEGEND}"
            f"\nEstimated warm-up: {self._warm_up_seconds / 60:.1f} minutes for {self._layers} "
            f"layers, from the {self._profile.name} profile's seconds_per_graph."
        )
        return "\n".join(lines)

    def _sizes_of(self, shapes: Sequence[Shape]) -> list[dict[str, int]]:
        """The result begins with the fewest tokens."""
        buckets = []
        for shape in shapes:
            sliced = shape.sliced if isinstance(shape, DecodeShape) else 0
            gathered = blocks_of(shape, self._limits.block_size) - sliced
            totals = {"tokens": shape.tokens, "sliced": sliced, "gathered": gathered}
            buckets.append(totals | asdict(shape))
        return sorted(buckets, key=lambda bucket: list(bucket.values()))


def _part_lines(shapes: Sequence[Shape]) -> list[str]:
    """Buckets that differ only in their context or their blocks share a line."""
    by_tokens = defaultdict(list)
    for shape in sorted(shapes, key=lambda shape: (shape.tokens, blocks_of(shape, 1))):
        by_tokens[_tokens_text(shape)].append(_keys_text(shape))
    return [f"{tokens:>28} {', '.join(keys)}" for tokens, keys in by_tokens.items()]


def _mixed_line(shape: PassShape) -> str:
    parts = [f"{_tokens_text(part)} {_keys_text(part)}" for part in shape.parts]
    return f"{shape.tokens:>9} tokens: {' and '.join(parts)}"


def _tokens_text(shape: Shape) -> str:
    if isinstance(shape, PrefillShape) and shape.packed:
        return f"{shape.queries} packed tokens after"
    if isinstance(shape, PrefillShape):
        return f"{shape.rows} x {shape.queries} tokens after"
    if shape.queries > 1:
        return f"{shape.rows} x {shape.queries} tokens over blocks"
    return f"{shape.rows} tokens over blocks"


def _keys_text(shape: Shape) -> str:
    if isinstance(shape, PrefillShape):
        return str(shape.context)
    counts = [(shape.sliced, ""), (shape.gathered, ""), (shape.shared, "s")]
    return "+".join(f"{count}{mark}" for count, mark in counts if count)
