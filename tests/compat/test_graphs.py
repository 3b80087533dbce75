"""`flat_pa` has static shapes and never reads a tensor on the host."""

import math

import pytest
import torch

from hpu_attn.compat import flat_pa
from hpu_attn.device.graph_backend import capture_on_cpu
from tests.compat.calls import GENERATIONS, call
from tests.scenes import Scene


def step(path, seq_lens, seed, generation="vllm-gaudi"):
    """A scene and its call. All have the same shapes: 3 rows, 12 entries and 12 blocks."""
    options = {"alibi_slopes": torch.linspace(0, 0.1 * seed, 4), "sinks": torch.full([4], seed / 2)}
    spare = 11 - sum(math.ceil(n / 4) for n in seq_lens)
    scene = Scene(seq_lens, spare_blocks=spare, options=options, seed=seed)
    keywords = call(scene, path, generation, 3 - len(seq_lens), 12, (math.nan, math.nan))
    return scene, keywords | {name: torch.matmul for name in keywords if "matmul" in name}


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_runs_on_the_meta_device(path, generation, dtype):
    _, keywords = step(path, [9, 3], 1, generation)
    for name, x in keywords.items():
        if isinstance(x, torch.Tensor):
            keywords[name] = x.to("meta", dtype if x.is_floating_point() else x.dtype)
    output = flat_pa(**keywords)
    assert (output.shape, output.dtype, output.is_meta) == ((3, 4, 16), dtype, True)


def test_a_replay_follows_every_changed_input(path):
    _, static = step(path, [9, 3], 1)
    output = torch.empty(3, 4, 16)

    def program():
        output.copy_(flat_pa(**static))

    replay = capture_on_cpu(program)
    for seed, seq_lens in enumerate([[1, 20, 7], [33]], 2):
        scene, keywords = step(path, seq_lens, seed)
        for name, x in keywords.items():
            if isinstance(x, torch.Tensor):
                static[name].copy_(x)
        output.fill_(math.nan)
        replay()
        scene.check(output[: len(seq_lens)])
        assert output[len(seq_lens) :].eq(0).all()


def test_it_compiles_to_one_graph_for_all_steps(path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(lambda keywords: flat_pa(**keywords), backend=backend, fullgraph=True)
    for seed, seq_lens in enumerate([[9, 3, 4], [1, 20, 7]], 1):
        scene, keywords = step(path, seq_lens, seed)
        scene.check(compiled(keywords))
    assert len(graphs) == 1


def test_it_compiles_with_dynamic_shapes_as_vllm_gaudi_asks(path):
    compiled = torch.compile(flat_pa, backend="eager", fullgraph=True, dynamic=True)
    for scene in (Scene([9, 3, 4]), Scene([30, 7], options={"scale": 0.7})):
        keywords = call(scene, path)
        scene.check(compiled(**keywords | {x: torch.matmul for x in keywords if "matmul" in x}))


@pytest.mark.parametrize("flag", ["false", "true"])
def test_a_cards_program_compiles_whole_through_the_hosts_modules(monkeypatch, flag):
    class Matmul(torch.nn.Module):
        def forward(self, x, y, out=None):
            return x @ y

    monkeypatch.setenv("VLLM_FP32_SOFTMAX", flag)
    keywords = call(Scene([9, 3], dtype=torch.bfloat16))
    keywords = {k: x.to("meta") if isinstance(x, torch.Tensor) else x for k, x in keywords.items()}
    keywords |= {name: Matmul() for name in keywords if "matmul" in name}
    torch.compiler.reset()
    compiled = torch.compile(flat_pa, backend="eager", fullgraph=True, dynamic=True)
    assert compiled(**keywords).shape == (2, 4, 16)
