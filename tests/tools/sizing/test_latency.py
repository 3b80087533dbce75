from dataclasses import replace

import pytest

from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import AttentionSize, ModelSize
from hpu_attn.tools.sizing.latency import StagePlanning, StepTimer
from hpu_attn.tools.sizing.loads import Load

# Only launches take time on this card: a layer is 1 ms.
PROFILE = replace(
    load_profile("gaudi2"),
    bandwidth_gb_s=1e12,
    matrix_tflops=1e12,
    attention_tflops=1e12,
    launch_us=1000,
)


def timer_of(*layers_of_stages, chunk_unit=1):
    stages = []
    for layers in layers_of_stages:
        model = ModelSize((AttentionSize(layers, 4, 4, 8, 8, 128),), layers)
        stages.append(StagePlanning(StepTime(CardTime(PROFILE, model), 16), None, None))
    return StepTimer(stages, longest_chunk=100, chunk_unit=chunk_unit)


def test_a_step_goes_through_every_stage():
    assert timer_of(2, 5).step(Load(3, 50)) == pytest.approx(7)


@pytest.mark.parametrize(("prompt_len", "chunks"), [(1, 1), (100, 1), (101, 2), (350, 4)])
def test_the_first_token_waits_for_every_chunk(prompt_len, chunks):
    assert timer_of(3).first_token(prompt_len) == pytest.approx(3 * chunks)


@pytest.mark.parametrize(
    ("unit", "prompt_len", "chunks"), [(64, 65, 2), (64, 256, 4), (128, 256, 4)]
)
def test_a_hybrids_chunks_end_with_its_blocks(unit, prompt_len, chunks):
    assert timer_of(3, chunk_unit=unit).first_token(prompt_len) == pytest.approx(3 * chunks)


@pytest.mark.parametrize("stages", [(2, 5), (5, 2)])
def test_a_pipeline_takes_chunks_at_the_pace_of_its_slowest_stage(stages):
    assert timer_of(*stages).first_token(400) == pytest.approx(2 + 4 * 5)
