"""A set of buckets and its padding, as `hpu-attn buckets` prints them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.padding import Padding, decode_padding, prompt_padding
from hpu_attn.attention.buckets.stored_limits import limits_as_json
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Buckets
from hpu_attn.attention.planning.step_time import Shape, blocks_of
from hpu_attn.config.profiles import Profile

_Sizes = dict[str, int]  # of one bucket, by name


class BucketSummary:
    def __init__(self, buckets: Buckets, limits: Limits, profile: Profile) -> None:
        self._buckets = buckets
        self._limits = limits
        self._profile = profile
        graphs = len(buckets.decode) + len(buckets.prompt)
        self._warm_up_seconds = graphs * profile.seconds_per_graph
        # These are by kind: a decode path, or "prompt".
        self._sizes: dict[str, list[_Sizes]] = {}
        self._padding: dict[str, Padding] = {}
        for path in ("contiguous", "gather"):
            if shapes := [shape for shape in buckets.decode if shape.path == path]:
                # A step that shares no block takes no bucket that both slices and gathers.
                unmixed = [shape for shape in shapes if not (shape.sliced and shape.gathered)]
                self._sizes[path] = _sizes_of(shapes, limits.block_size)
                self._padding[path] = decode_padding(limits, unmixed, path == "contiguous")
        self._sizes["prompt"] = _sizes_of(buckets.prompt, limits.block_size)
        self._padding["prompt"] = prompt_padding(limits, buckets.prompt)

    def as_json(self) -> dict[str, object]:
        return {
            "profile": self._profile.name,
            "limits": limits_as_json(self._limits),
            "decode_graphs": len(self._buckets.decode),
            "prompt_graphs": len(self._buckets.prompt),
            "estimated_warm_up_seconds": self._warm_up_seconds,
            "padding": {kind: padding._asdict() for kind, padding in self._padding.items()},
            "buckets": self._sizes,
        }

    def as_text(self) -> str:
        lines = []
        for kind, buckets in self._sizes.items():
            lines.append(f"{kind}: {len(buckets)} graphs; {_padding_text(self._padding[kind])}")
            lines += _bucket_lines(kind, buckets)
        lines.append(
            f"\n{len(self._buckets.decode)} decode and {len(self._buckets.prompt)} prompt graphs. "
            "a+b is a sliced and b gathered blocks; s marks shared ones, which are read once for "
            "all rows.\nEach kind's figures are over steps of every size. Times are modelled, for "
            f"a model like Llama 3 8B.\nEstimated warm-up: {self._warm_up_seconds / 60:.1f} "
            f"minutes, from the {self._profile.name} profile's seconds_per_graph."
        )
        return "\n".join(lines)


def _sizes_of(shapes: Sequence[Shape], block_size: int) -> list[_Sizes]:
    """The result begins with the fewest tokens."""
    buckets = []
    for shape in shapes:
        sliced = shape.sliced if isinstance(shape, DecodeShape) else 0
        gathered = blocks_of(shape, block_size) - sliced
        totals = {"tokens": shape.tokens, "sliced": sliced, "gathered": gathered}
        buckets.append(totals | asdict(shape))
    return sorted(buckets, key=lambda bucket: list(bucket.values()))


def _bucket_lines(kind: str, buckets: list[_Sizes]) -> list[str]:
    """Buckets that differ only in their context or their blocks share a line."""
    by_tokens = defaultdict(list)
    for bucket in buckets:
        tokens = str(bucket["rows"])
        if kind == "prompt" or bucket["queries"] > 1:
            tokens += f" x {bucket['queries']}"
        if "context" in bucket:
            by_tokens[f"{tokens:>9} tokens after"].append(str(bucket["context"]))
        else:
            marks = {"sliced": "", "gathered": "", "shared": "s"}
            blocks = [f"{bucket[name]}{mark}" for name, mark in marks.items() if bucket[name]]
            by_tokens[f"{tokens:>9} tokens over blocks"].append("+".join(blocks))
    return [f"{tokens} {', '.join(sizes)}" for tokens, sizes in by_tokens.items()]


def _padding_text(padding: Padding) -> str:
    ours = _slowdown_text(padding.mean_slowdown, padding.worst_slowdown)
    peers = _slowdown_text(padding.peer_mean_slowdown, padding.peer_worst_slowdown)
    return (
        f"mean padding {padding.tokens:.0%} of tokens and {padding.blocks:.0%} of blocks\n"
        f"  time of a padded step over an exact one: {ours} (vllm-gaudi's defaults: {peers})"
    )


def _slowdown_text(mean: float, worst: float) -> str:
    return f"{mean:.2f} on average and {worst:.2f} at worst" if mean else "no bucket"
