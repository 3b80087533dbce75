"""A kind of layer that the engine has never heard of, in one file: it has recurrent state.

Its result for a token is its input for the token before, as in RWKV. A block holds one such input,
that of the last token in the block.
"""

from typing import NamedTuple

import numpy as np
import torch

from hpu_attn.engine.groups.base import CachedLayer, CacheGroup


class ShiftSpec(NamedTuple):
    block_bytes: int
    window: int = 2


class States:
    def __init__(self, num_blocks, width):
        self.rows = torch.full((num_blocks + 1, width), torch.nan)
        self.stored = (self.rows,)

    def move(self, run):
        sources, targets = run.view(2, -1).unbind()
        self.rows.index_copy_(0, targets, self.rows.index_select(0, sources))


class ShiftInputs(NamedTuple):
    before: object  # for each token: the row of the one before it, or -1 if that is not in the pass
    read_blocks: object
    write_blocks: object


class ShiftGroup(CacheGroup):
    def __init__(self, layout, setup):
        self._scratch = setup.limits.num_blocks
        self._block_size = setup.limits.block_size
        layers = {name: setup.layers[name] for name in layout.layers}
        for layer in layers.values():
            layer.states = States(setup.limits.num_blocks, layer.width)
        super().__init__(layout, {name: layer.states for name, layer in layers.items()})
        for layer in layers.values():
            layer.entry = self.entry

    @classmethod
    def create(cls, layouts, setup):
        return [cls(layout, setup) for layout in layouts]

    def plan(self, batch, forward_pass):
        positions, _ = batch.positions_and_slots()
        sequences = np.arange(len(batch.seq_lens)).repeat(batch.query_lens)
        inputs = self.idle_inputs(forward_pass.shape)
        rows = {
            (sequences[index], positions[index]): row
            for row, index in enumerate(forward_pass.step_indices)
            if index >= 0
        }
        for (sequence, position), row in rows.items():
            inputs.before[row] = rows.get((sequence, position - 1), -1)
            if position:
                inputs.read_blocks[row] = self._block(batch, sequence, position - 1)
            ends_block = (position + 1) % self._block_size == 0
            if ends_block or (sequence, position + 1) not in rows:
                inputs.write_blocks[row] = self._block(batch, sequence, position)
        return inputs

    def idle_inputs(self, shape):
        scratch = np.full(shape.tokens, self._scratch)
        return ShiftInputs(np.full(shape.tokens, -1), scratch, scratch.copy())

    def _block(self, batch, sequence, position):
        return batch.slots(sequence, position) // self._block_size


class TokenShift(CachedLayer):
    kind = ShiftGroup

    def __init__(self, width):
        self.width = width

    def spec(self, options, limits):
        return ShiftSpec(block_bytes=4 * self.width)

    def shift(self, hidden, positions):
        inputs = self.entry.read()
        stored = self.states.rows.index_select(0, inputs.read_blocks)
        in_pass = hidden.index_select(0, inputs.before.clamp(min=0))
        shifted = torch.where(inputs.before[:, None] >= 0, in_pass, stored)
        self.states.rows.index_copy_(0, inputs.write_blocks, hidden)
        return torch.where(positions[:, None] > 0, shifted, 0)
