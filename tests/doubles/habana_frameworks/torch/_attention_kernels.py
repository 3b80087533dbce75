"""FusedSDPA and the FP8 product, under the schemas of the bridge's kernels_register.cpp."""

import torch

from habana_frameworks import machine

FP8 = torch.float8_e4m3fn
MOST_PAIRS = (
    2**28
)  # of a query and a key. Larger calls have given garbage, or tripped the watchdog.
# The fast softmax is wrong where a few keys dominate. How is not known: here their logits saturate.
FAST_LOGIT_LIMIT = 20
SCHEMAS = {
    "sdpa_recomp_fwd": "(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, "
    "float scale, bool is_causal, bool requires_backward, str softmax_mode, "
    "Tensor? valid_seq_len, str seq_padding_type) -> (Tensor, Tensor, Tensor, Tensor)",
    "cast_to_fp8_v2.scalar": "(Tensor input, float scale, bool stochastic_rounding=False, "
    "bool is_amax=False, ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
    "cast_to_fp8_v2": "(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, "
    "bool is_amax=False, ScalarType dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
    "fp8_gemm_v2": "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, "
    "ScalarType out_dtype, Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, "
    "bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
    "fp8_gemm_v2.scalar": "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, "
    "ScalarType out_dtype, float A_scale_inv, float B_scale_inv, Tensor? bias=None, "
    "bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
}


def _check_sdpa(q, k, v, mask, p, scale, is_causal, statistics, mode, lengths, padding):
    if p or lengths is not None:
        raise NotImplementedError("The double has no dropout or lengths.")
    assert q.dim() == k.dim() == v.dim() <= 5, "Grouped heads take one more dimension."
    assert q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype."
    assert q.itemsize > 1, "FP8 has a kernel of its own."
    assert mode in ("none", "fast", "fp32")
    assert mode != "fp32" or q.dtype == torch.bfloat16, "The float32 softmax is for bfloat16."
    assert padding in ("left", "right")
    assert not (is_causal and statistics), "Pieces computed in causal mode merge wrongly."
    assert not is_causal or q.shape[-2] == k.shape[-2], "The triangle starts at the first key."
    assert q.shape[-2] * k.shape[-2] <= MOST_PAIRS, "A card fails on so large a call."
    if statistics:  # Only vllm-gaudi's pieces are known to run with these.
        given = (x for x in (q, k, v, mask) if x is not None)
        assert all(x.is_contiguous() for x in given), "A piece must be contiguous."
    if mask is not None:
        assert len(mask) == len(q), "The mask must have the batch's size."
        assert not is_causal, "A mask cannot be combined with is_causal."
        assert (mask.dim(), mask.dtype) == (q.dim(), q.dtype), "The mask is added to the logits."
        assert mask.numel() * mask.itemsize < 2**31, "A card gives NaN from 2 GiB of mask on."
    rows = (*q.shape[:-1], 1) if statistics else (1,)
    sums = q.dtype if mode == "fast" else torch.float32
    seed = q.new_empty(1, dtype=torch.int32)
    return q.new_empty(q.shape), q.new_empty(rows), q.new_empty(rows, dtype=sums), seed


def _sdpa(q, k, v, mask, p, scale, is_causal, statistics, mode, *others):
    """The mask is added, so a NaN behind it still spreads, and a row of -inf is NaN."""
    results = _check_sdpa(q, k, v, mask, p, scale, is_causal, statistics, mode, *others)
    output, row_max, inverse_sum, _ = results
    machine.calls["sdpa"] += 1
    machine.calls["causal_sdpa"] += is_causal
    logits = q.float() @ k.float().mT * scale
    if mode == "fast":
        logits = logits.clamp(max=FAST_LOGIT_LIMIT)
    if is_causal:
        mask = logits.new_full(logits.shape[-2:], -torch.inf).triu(1)
    logits = logits if mask is None else logits + mask
    output.copy_(logits.softmax(-1) @ v.float())
    if statistics:  # The sum belongs to the maximum as it is returned, in the dtype of q.
        row_max.copy_(logits.amax(-1, keepdim=True))
        inverse_sum.copy_(1 / (logits - row_max).exp().sum(-1, keepdim=True))
    else:
        row_max.fill_(torch.nan), inverse_sum.fill_(torch.nan)
    return results


def _to_fp8(numbers, scale, stochastic_rounding=False, is_amax=False, dtype=None, shape=None):
    assert numbers.dtype in (torch.float32, torch.bfloat16)
    assert (stochastic_rounding, is_amax, dtype, shape) == (False, False, FP8, None)
    assert machine.generation > 1, "The first Gaudi has no FP8."
    most = 240 if machine.generation == 2 else 448
    return (numbers.float() * scale).clamp(-most, most).to(FP8), numbers.new_empty(0).float()


def _fp8_product(a, trans_a, b, trans_b, d, dtype, a_scale=None, b_scale=None, bias=None, *others):
    a_scale, b_scale = (1 if x is None else x for x in (a_scale, b_scale))
    assert a.dtype == b.dtype == FP8, "Both factors must be FP8."
    assert dtype in (torch.float32, torch.bfloat16)
    assert d is None
    assert not any(others)
    a, b = (x.float().mT if flip else x.float() for x, flip in ((a, trans_a), (b, trans_b)))
    machine.calls["fp8_gemm"] += not a.is_meta
    assert bias is None or bias.dtype == dtype
    return (a @ b * (a_scale * b_scale) + (0 if bias is None else bias)).to(dtype)


_library = torch.library.Library("hpu", "FRAGMENT")
for _name, _schema in SCHEMAS.items():
    _kernel = {"sdpa": _sdpa, "cast": _to_fp8, "fp8": _fp8_product}[_name.partition("_")[0]]
    _library.define(_name + _schema)
    _library.impl(_name, _kernel, "CPU")
    _library.impl(_name, _check_sdpa if _kernel is _sdpa else _kernel, "Meta")
