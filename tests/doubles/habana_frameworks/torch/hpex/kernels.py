import torch

from habana_frameworks import machine


@torch.library.custom_op("hpu::sdpa_recomp_fwd", mutates_args=())
def _sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    """The mask is added, so a NaN behind it still spreads, and a row with no key is NaN."""
    machine.calls["sdpa"] += 1
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return ((q.float() @ k.mT * scale + mask).softmax(-1) @ v).to(q.dtype)


_sdpa.register_fake(lambda q, k, v, mask, scale: q.new_empty(q.shape))


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx,
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
    ):
        if dropout_p or valid_seq_len is not None or return_dropout_mask or return_attn_probs:
            raise NotImplementedError("The double has no dropout, lengths or further results.")
        assert q.dim() == k.dim() == v.dim() == 4, (
            "Grouped heads need [batch, heads, length, size]."
        )
        assert q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype."
        assert q.itemsize > 1, "FP8 has a kernel of its own."
        assert softmax_mode.lower() in ("none", "fast", "fp32")
        if attn_mask is None:
            attn_mask = q.new_zeros(1, 1, q.shape[2], k.shape[2])
        else:
            assert not is_causal, "A mask cannot be combined with is_causal."
        assert attn_mask.dim() == 4, "The mask must be [batch, heads or 1, queries, keys]."
        assert attn_mask.dtype == q.dtype, "The mask is added, in the dtype of q."
        if is_causal:
            attn_mask = torch.full_like(attn_mask, -torch.inf).triu(1)
        return _sdpa(q, k, v, attn_mask, q.shape[-1] ** -0.5 if scale is None else scale)
