"""Counts the bytes that a decode of recurrent states moves, ours and vllm-gaudi's.

Each figure is over one read and one write of the states. Ours includes the convolution and its
history, and theirs has neither. The exit status is 1 if ours is the larger.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hpu_attn.cost.meter import Meter
from hpu_attn.device.meta import MetaDevice
from hpu_attn.ops.recurrent.planning import StateDecodeShape
from hpu_attn.ops.recurrent.states import StateSize
from tests.ops.recurrences import GRANITE_MICRO, QWEN_27B, Layer, meta_program
from tests.peers import runtime

ROWS = 32
empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")


def their_gated_delta_net(size: StateSize, states: torch.Tensor) -> Callable[[], object]:
    return partial(
        import_module("vllm_gaudi.ops.hpu_gdn_pytorch").hpu_fused_recurrent_gated_delta_rule,
        q=empty(ROWS, 1, size.key_heads, size.key_size),
        k=empty(ROWS, 1, size.key_heads, size.key_size),
        v=empty(ROWS, 1, size.heads, size.value_size),
        g=empty(ROWS, 1, size.heads, dtype=torch.float32),
        beta=empty(ROWS, 1, size.heads),
        initial_state=states,
        ssm_state_indices=empty(ROWS, dtype=torch.int64),
        use_qk_l2norm_in_kernel=True,
    )


def their_mamba2(size: StateSize, states: torch.Tensor) -> Callable[[], object]:
    by_head = empty(size.heads, 1).expand(-1, size.value_size)
    return partial(
        import_module("vllm_gaudi.ops.ops_selector").get_selective_state_update_impl(),
        states,
        x=empty(ROWS, size.heads, size.value_size),
        dt=empty(ROWS, size.heads, 1).expand(-1, -1, size.value_size),
        A=empty(size.heads, dtype=torch.float32),
        B=empty(ROWS, size.key_heads, size.key_size),
        C=empty(ROWS, size.key_heads, size.key_size),
        D=by_head,
        dt_bias=by_head,
        dt_softplus=True,
        state_batch_indices=empty(ROWS, dtype=torch.int64),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of vllm-gaudi's repository")
    checkout = parser.parse_args().checkout.expanduser().resolve()
    if not (checkout / "vllm_gaudi/ops/hpu_gdn_pytorch.py").is_file():
        parser.error(f"{checkout} lacks vllm_gaudi/ops/hpu_gdn_pytorch.py.")
    runtime.prepare(checkout)

    rows = []
    for kind, size, their_program in [
        ("gated_delta_net", QWEN_27B, their_gated_delta_net),
        ("mamba2", GRANITE_MICRO, their_mamba2),
    ]:
        device = MetaDevice(torch.device("meta"))
        program, _ = meta_program(Layer.random(kind, size), [StateDecodeShape(ROWS)], device)
        our_state_bytes = ROWS * size.state_bytes(torch.bfloat16, torch.float32)
        ours = Meter().measure(program).bytes_moved / (2 * our_state_bytes)
        states = empty(ROWS, size.heads, size.value_size, size.key_size, dtype=torch.float32)
        their_cost = Meter(strict=False).measure(their_program(size, states))
        rows.append((kind, their_cost.bytes_moved / (2 * states.nbytes), ours))
    print(tabulate(rows, ["Layer", "vllm-gaudi", "Ours"], tablefmt="github", floatfmt=".2f"))
    return any(ours > theirs for _, theirs, ours in rows)


if __name__ == "__main__":
    sys.exit(main())
