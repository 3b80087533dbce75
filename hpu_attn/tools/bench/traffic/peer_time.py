"""The time of steps as vllm-gaudi runs them, by the same model of a card's time as ours."""

from dataclasses import replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import StepTime, prefill_pairs
from hpu_attn.tools.bench.traffic.peer_steps import Defragmenter, PeerBuckets, PeerFlags, PromptPass
from hpu_attn.tools.bench.traffic.prices import block_copy, block_read, without_copies
from hpu_attn.vllm_plugin.probes.closed_loop import LoopStep, LoopSteps

# The bytes that its decode moves for each byte of K and V that it reads in place, at Llama 3 8B's
# heads. `scripts/compare_peer.py` holds them against the cost meter's count of a checkout.
DECODE_BYTES = 1.26
# A Gaudi 3 has two fused operators for its softmax. One is on by default, and the other with
# VLLM_FUSED_BLOCK_SOFTMAX. We count both as on.
FUSED_DECODE_BYTES = 1.16
_CARDS_WITHOUT_FUSION = ("gaudi1", "gaudi2")
_MOVE_LAUNCHES = 2  # one for K and one for V


def peer_times(steps: LoopSteps, limits: Limits, flags: PeerFlags, time: StepTime) -> list[float]:
    """Price the steady steps, which have prefix caching if and only if the `flags` have it."""
    server = _Server(limits, flags, time)
    for step in steps.ramp:
        server.place(step)
    return [server.run(step) for step in steps.steady]


class _Server:
    def __init__(self, limits: Limits, flags: PeerFlags, time: StepTime) -> None:
        self._flags = flags
        self._time = time
        self._dense_time = without_copies(time)  # It has none of our guards against NaN.
        self._buckets = PeerBuckets(limits, flags)
        self._defragmenter = Defragmenter(limits.num_blocks)
        is_fused = time.card.profile.name not in _CARDS_WITHOUT_FUSION
        self._entry = block_read(time) * (FUSED_DECODE_BYTES if is_fused else DECODE_BYTES)

    def place(self, step: LoopStep) -> float:
        """Place the step's blocks, and return the time of the moves that this takes."""
        if not self._flags.contiguous:
            return 0.0
        copies = self._defragmenter.arrange(step.blocks_in_use)
        if copies == 0:
            return 0.0
        return _MOVE_LAUNCHES * self._time.card.launch + copies * block_copy(self._time)

    def run(self, step: LoopStep) -> float:
        seconds = self.place(step)
        batch = replace(step.batch, blocks=self._defragmenter.physical[step.batch.blocks])
        if decode := self._buckets.decode_pass(batch):
            seconds += self._decode(decode)
        for prompt in self._buckets.prompt_passes(batch):
            seconds += self._prompt(prompt)
            if rows := step.is_sampled[prompt.sequences].sum():
                seconds += self._time.card.lm_head(rows)
        return float(seconds)

    def _decode(self, shape: DecodeShape) -> float:
        card = self._time.card
        attention = shape.entries * self._entry + shape.gathered * self._time.widest.gather
        return float(card.outside_attention(shape.rows) + attention + card.lm_head(shape.rows))

    def _prompt(self, prompt: PromptPass) -> float:
        """FusedSDPA skips what lies above the diagonal only if it is given no mask."""
        tokens = prompt.tokens
        keys = tokens + prompt.context_blocks * self._time.block_size
        has_mask = self._flags.merged_prefill or prompt.context_blocks > 0
        pairs = tokens * keys if has_mask else prefill_pairs(1, tokens, 0)
        gathering = prompt.context_blocks * self._time.widest.gather
        attention = self._dense_time.dense(tokens, keys, pairs) + gathering
        return float(self._time.card.outside_attention(tokens) + attention)
