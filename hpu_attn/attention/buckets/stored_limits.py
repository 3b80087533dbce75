"""An engine's limits as recordings and JSON reports hold them.

The record is kept apart from `Limits`, so that a change to that class changes no stored format.
"""

from typing import Annotated

import msgspec

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.config.fields import Positive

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
    narrower_groups: _Groups = msgspec.field(default=(), name="further_groups")

    def __post_init__(self) -> None:
        if sum(share for _, share in self.narrower_groups) >= 1:
            raise ValueError("The shares of further_groups must add up to less than 1")

    @classmethod
    def of(cls, limits: Limits) -> "StoredLimits":
        return cls(**{name: getattr(limits, name) for name in cls.__struct_fields__})

    def limits(self) -> Limits:
        return Limits(**msgspec.structs.asdict(self))


def limits_as_json(limits: Limits) -> dict[str, object]:
    return dict(msgspec.to_builtins(StoredLimits.of(limits)))
