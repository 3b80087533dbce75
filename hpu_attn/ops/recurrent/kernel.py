"""Runs a recurrent layer's parts over its cache of states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpu_attn.device.base import Device
from hpu_attn.device.cpu import CpuDevice
from hpu_attn.ops.recurrent.decode import decode
from hpu_attn.ops.recurrent.drafts import accept, try_drafts
from hpu_attn.ops.recurrent.in_place import advance_in_place
from hpu_attn.ops.recurrent.planning import AdvancingIndex, ScanIndex, StateDraftsIndex, StateIndex
from hpu_attn.ops.recurrent.rules import Rule
from hpu_attn.ops.recurrent.scan import joined, scan
from hpu_attn.ops.recurrent.states import StateCache, States


class RecurrentKernel:
    """The convolution and the recurrence of one layer. The gated norm follows it."""

    def __init__(self, rule: Rule, device: Device) -> None:
        self.rule = rule
        self._in_place = isinstance(device, CpuDevice)

    def run(
        self,
        inputs: Tensor,
        gates: Tensor,
        cache: StateCache,
        parts: Sequence[StateIndex[Tensor]],
        result_rows: Tensor | None = None,
    ) -> Tensor:
        """Advance the parts' states, and return [results, heads, value_size] in the inputs' dtype.

        No part may read a block that another writes. The calls among which a scan is divided
        therefore each need a `run` of their own. A part with drafts must come first, and its states
        advance only in `accept`.

        Args:
            inputs: [tokens, channels], as they are before the convolution.
            gates: [tokens, gates], in the order that the rule names.
            result_rows: as the function of that name gives them. The results then lie as the
                inputs do, with zeros for padding. Without it they lie as in the parts, end to end,
                and those of padding may be anything.
        """
        results = []
        advancing = []
        for index in parts:
            if isinstance(index, StateDraftsIndex):
                results.append(self._try_drafts(inputs, gates, cache, index))
            else:
                advancing.append(index)
        if self._in_place:
            for index in advancing:
                results.append(advance_in_place(self.rule, inputs, gates, cache, index))
        elif advancing:
            results += self._advance(inputs, gates, cache, advancing)
        if result_rows is None:
            return joined(results)
        results.append(results[0].new_zeros(1, *results[0].shape[1:]))
        return torch.cat(results).index_select(0, result_rows)

    def accept(self, cache: StateCache, blocks: Tensor, counts: Tensor) -> None:
        """Advance these states by the first `counts` tokens of their last part with drafts."""
        assert cache.pending is not None
        cache.write(blocks, accept(cache.read(blocks), cache.pending.read(blocks), counts))

    def _try_drafts(
        self, inputs: Tensor, gates: Tensor, cache: StateCache, index: StateDraftsIndex[Tensor]
    ) -> Tensor:
        assert cache.pending is not None
        result, pending = try_drafts(self.rule, inputs, gates, cache.read(index.blocks), index)
        cache.pending.write(index.blocks, pending)
        return result

    def _advance(
        self,
        inputs: Tensor,
        gates: Tensor,
        cache: StateCache,
        parts: Sequence[AdvancingIndex[Tensor]],
    ) -> list[Tensor]:
        """All parts' states are written at once, since each write ends a compiled graph."""
        results = []
        convs = []
        recurrents = []
        for index in parts:
            states = cache.read(index.read_blocks)
            if isinstance(index, ScanIndex):
                states = states.zero_where(index.is_fresh)
                result, states = scan(self.rule, inputs, gates, states, index)
            else:
                result, states = decode(self.rule, inputs, gates, states, index)
            results.append(result)
            convs.append(states.conv)
            recurrents.append(states.recurrent)
        blocks = joined([index.write_blocks for index in parts])
        cache.write(blocks, States(joined(convs), joined(recurrents)))
        return results
