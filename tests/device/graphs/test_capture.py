"""What a graph freezes, on each back end that this machine has."""

import pytest
import torch

from hpu_attn import KVCache
from hpu_attn.device.registry import device_for
from tests.scenes import Scene


def test_a_graph_follows_tensors_but_freezes_scalars_and_addresses(device):
    state = {"x": torch.ones(2, device=device), "factor": 2}
    first, output = state["x"], torch.zeros(2, device=device)

    def program():
        output.copy_(state["x"] * state["factor"])

    replay = device_for(device).graphs.capture(program)
    replay()
    first.fill_(5)
    output.fill_(torch.nan)
    if device == "cpu":  # torch.compile would notice, and compile again.
        state.update(x=torch.zeros(2), factor=100)
    replay()
    assert output.tolist() == [10, 10]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_cuda_graphs_replay_the_portable_program(path):
    scene = Scene([20, 5, 33], [1, 5, 1], shared_blocks=1)
    attention, cache = scene.attention(device="cuda"), KVCache(scene.layout("cuda"))
    assert attention.warm_up(cache, max_num_seqs=4, max_model_len=40, graphs=True).captured
    scene.check(scene.run(attention, scene.fill(cache)))
    assert attention.late_compilations == 0
