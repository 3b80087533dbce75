"""The buckets of models that embed or score their inputs, and so never decode."""

from hpu_attn.attention.buckets.target import Target
from hpu_attn.attention.planning.encoder import most_rows
from hpu_attn.attention.planning.shapes import Buckets, EncoderShape, PassShape

_SHORTEST_ROW = 128
_ROW_RATIO = 4


def without_decodes(buckets: Buckets) -> Buckets:
    """Keep what serves prompts, of the buckets of a decoder."""
    mixed = []
    for shape in buckets.mixed:
        if prompt := shape.prompt:
            mixed.append(PassShape(min(shape.tokens, prompt.tokens), (prompt,)))
    return buckets._replace(decode=[], mixed=list(dict.fromkeys(mixed)), decode_parts=[])


def encoder_buckets(target: Target, budget: int) -> Buckets:
    """Give whole graphs by the step's number of tokens, and by the length of its longest input."""
    sizes = target.bounding_sizes()
    row_lengths = _row_lengths(target.limits.max_model_len)[-budget:]
    while True:
        shapes = [_encoder_pass(tokens, length) for tokens in sizes for length in row_lengths]
        shapes = list(dict.fromkeys(shapes))
        if len(shapes) <= budget:
            return Buckets(mixed=shapes)
        sizes = sizes[(len(sizes) - 1) % 2 :: 2]  # Every other size goes, and the last one stays.


def _row_lengths(longest_input: int) -> list[int]:
    lengths = []
    length = _SHORTEST_ROW
    while 2 * length <= longest_input:
        lengths.append(length)
        length *= _ROW_RATIO
    return [*lengths, longest_input]


def _encoder_pass(tokens: int, longest_input: int) -> PassShape:
    """The pass's attention has one row for all tokens, or short rows if those have fewer pairs."""
    one_row = EncoderShape(rows=1, queries=tokens)
    short_rows = EncoderShape(rows=most_rows(tokens, longest_input), queries=longest_input)
    return PassShape(tokens, (min(one_row, short_rows, key=lambda shape: shape.pairs),))
