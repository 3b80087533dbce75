import torch


class FusedSDPA(torch.autograd.Function):
    """Only the peers call it. Ours is the operator behind it, in _attention_kernels.py."""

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
        if return_dropout_mask or return_attn_probs:
            raise NotImplementedError("The double has no further results.")
        grouped = q.unflatten(1, (k.shape[1], -1)), k[:, :, None], v[:, :, None]
        mask = None if attn_mask is None else attn_mask[:, None]
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        options = is_causal, False, softmax_mode.lower(), valid_seq_len, seq_padding_type
        return torch.ops.hpu.sdpa_recomp_fwd(*grouped, mask, dropout_p, scale, *options)[0].flatten(
            1, 2
        )
