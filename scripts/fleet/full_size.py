"""Gives a deployment's configuration and flags to the estimate behind `hpu-attn plan`."""

import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

from hpu_attn.cli.dry_runs import on_stand_ins
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card import memory_of
from scripts.fleet.checkpoints import full_config, save_config
from scripts.fleet.images import save_full_processor
from scripts.sweep.trial import Outcome, outcome_of

PROFILE = "gaudi2"
_USUAL_CONTEXT = 19000  # of the fleet's prompts


@contextmanager
def full_size_flags(row):
    """Give the deployment's model and flags, with its environment set for a dry run."""
    with (
        on_stand_ins(PROFILE),
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, row.environment()),
    ):
        if row.images:
            save_full_processor(row.model, folder)
        yield [save_config(row, full_config(row), folder), *row.serve_flags(row.cards)]


def plan_full_size(row):
    """If it is served, the detail is the tokens that its cache holds."""
    profile = load_profile(PROFILE)
    with full_size_flags(row) as flags:
        from hpu_attn.tools.sizing.estimate import estimate

        try:
            found = estimate(flags, profile, memory_of(profile), [_USUAL_CONTEXT], [1])
        except ValueError as error:
            return outcome_of(error)
    if not found.fits:
        return Outcome("failed", found.shortage)
    return Outcome("served", f"{found.cache.tokens:,}")
