"""An engine's limits as recordings and JSON reports hold them.

The record is kept apart from `Limits`, so that a change to that class changes no stored format.
"""

from dataclasses import fields
from typing import Annotated

import msgspec

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.config.fields import Positive

# Only a model that generates has its steps recorded, or buckets fitted to them. Recorded steps
# show for themselves how their drafts are spread.
_NAMES = [field.name for field in fields(Limits) if field.name not in ("workload", "even_drafts")]
_Share = Annotated[float, msgspec.Meta(gt=0, lt=1)]
_Groups = Annotated[tuple[tuple[Positive | None, _Share], ...], msgspec.Meta(max_length=256)]


class StoredLimits(msgspec.Struct, forbid_unknown_fields=True):
    max_num_seqs: Positive
    max_model_len: Positive
    max_num_batched_tokens: Positive
    num_blocks: Positive
    block_size: Positive
    tokens_per_decode: Positive = 1
    shared_blocks: bool = True
    undeclared_drafts: bool = False
    # For each cache group but the widest, its window and its share of the layers. Recordings of
    # formats 1 and 2 have this in place of the model's size.
    further_groups: _Groups = ()

    def __post_init__(self) -> None:
        if sum(share for _, share in self.further_groups) >= 1:
            raise ValueError("The shares of further_groups must add up to less than 1")

    @classmethod
    def of(cls, limits: Limits) -> "StoredLimits":
        return cls(**{name: getattr(limits, name) for name in _NAMES})

    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in _NAMES})


def limits_as_json(limits: Limits) -> dict[str, object]:
    return dict(msgspec.to_builtins(StoredLimits.of(limits)))
