"""Prompts with images on the Gaudi device layer. image_family_cases.py has every family."""

import pytest
from habana_frameworks import machine

from tests.device.on_double.images import check_on_one_card


# Gemma 3's image tokens see each other, and Qwen3-VL has M-RoPE and adds images to several layers.
@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3-VL"] if machine.lazy else ["Gemma 3"])
def test_images_match_transformers_and_nothing_compiles_late(tmp_path, family):
    check_on_one_card(tmp_path, family)
