"""Gives the CPU the two things that a Gaudi's kernels do and its own do not."""

import warnings

import torch

from habana_frameworks.torch import _attention_kernels, _four_bit_kernels, _fp8_expert_kernels  # noqa: F401

_library = torch.library.Library("aten", "IMPL")


def _bmm_out(left, right, *, out):
    """The matrix engine sums in float32 and writes the dtype of `out`."""
    if left.dtype != right.dtype or left.itemsize == 1:
        raise RuntimeError(f"bmm has no kernel for {left.dtype} and {right.dtype}.")
    wide = torch.promote_types(left.dtype, torch.float32)
    return out.resize_(*left.shape[:2], right.shape[2]).copy_(left.to(wide).bmm(right.to(wide)))


def _index_copy_(target, dim, index, source):
    """FP8 too."""
    if index.dtype != torch.int64 or target.dtype != source.dtype or (index < 0).any():
        raise RuntimeError("index_copy_ takes int64 indices from 0 up, and rows of the same dtype.")
    target.movedim(dim, 0).index_put_((index,), source.movedim(dim, 0))
    return target


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Torch warns of a kernel that replaces another.
    _library.impl("bmm.out", _bmm_out, "CPU")
    _library.impl("bmm.out", _bmm_out, "Meta")
    _library.impl("index_copy_", _index_copy_, "CPU")
    _library.impl("index_copy", lambda x, *others: _index_copy_(x.clone(), *others), "CPU")
