"""Gives a deployment's configuration and flags to the estimate behind `hpu-attn plan`."""

import os
import tempfile
from unittest.mock import patch

from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card import memory_of
from hpu_attn.vllm_plugin.launch import opt_in_quietly
from scripts.fleet.checkpoints import full_config, save_config
from scripts.sweep.trial import Outcome, outcome_of

_PROFILE = "gaudi2"
_USUAL_CONTEXT = 19000  # of the fleet's prompts


def plan_full_size(row):
    """If it is served, the detail is the tokens that its cache holds."""
    opt_in_quietly("cpu")
    from hpu_attn.tools.sizing.estimate import estimate

    profile = load_profile(_PROFILE)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, row.environment(), HPU_ATTN_PROFILE=_PROFILE),
    ):
        flags = [save_config(row, full_config(row.model), folder), *row.serve_flags(row.cards)]
        try:
            found = estimate(flags, profile, memory_of(profile), [_USUAL_CONTEXT], [1])
        except ValueError as error:
            return outcome_of(error)
    if not found.fits:
        return Outcome("failed", found.shortage)
    return Outcome("served", f"{found.cache.tokens:,}")
