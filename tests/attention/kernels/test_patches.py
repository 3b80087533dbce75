"""Attention among an image's patches, against dense attention in float64."""

import pytest
import torch

from hpu_attn.attention.kernels import patches
from hpu_attn.attention.kernels.arithmetic import arithmetic_for
from hpu_attn.config.settings import Precision
from hpu_attn.cost.meter import measure
from hpu_attn.device.registry import device_for

ON_CPU = arithmetic_for(device_for("cpu"), Precision.EXACT)


def dense(query, keys, values, is_visible):
    """Two query heads share each KV head."""
    keys, values = (heads[0].double().repeat_interleave(2, 1) for heads in (keys, values))
    logits = torch.einsum("qhd,khd->hqk", query[0].double(), keys) / 2
    weights = logits.masked_fill(~is_visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).float()


@pytest.mark.parametrize("seed", range(20))
def test_a_patch_sees_its_window_or_its_image_and_never_padding(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(1, 9, (1 + seed % 7,))
    real = int(sizes.sum())
    windows = torch.cat([1 + torch.arange(len(sizes)).repeat_interleave(sizes), torch.zeros(seed)])
    query, keys, values = (torch.randn(1, len(windows), heads, 4) for heads in (4, 2, 2))
    values[:, real:] = 1e6

    mask = patches.window_mask(windows.int(), 8, torch.float32)
    in_windows = patches.attend_in_windows(query, keys, values, mask, 0.5, ON_CPU)[0]
    expected = dense(query, keys, values, windows[:, None] == windows)
    torch.testing.assert_close(in_windows[:real], expected[:real])
    assert in_windows.isfinite().all()

    mask = patches.padding_mask(windows == 0, torch.float32)
    whole = patches.attend(query, keys, values, mask, 0.5, ON_CPU)[0]
    torch.testing.assert_close(whole, dense(query, keys, values, windows > 0))


def test_on_a_card_the_largest_image_takes_memory_in_proportion_to_its_patches():
    arithmetic = arithmetic_for(device_for("meta"), Precision.DEFAULT)
    heads = torch.empty(1, 65536, 16, 72, dtype=torch.bfloat16, device="meta")
    mask = patches.padding_mask(torch.empty(65536, dtype=torch.bool, device="meta"), heads.dtype)
    cost = measure(lambda: patches.attend(heads, heads, heads, mask, 1.0, arithmetic))
    assert cost.by_operator["sdpa_recomp_fwd"] == 65536**2 // 2**26
    assert cost.peak_bytes < 6 * heads.nbytes
