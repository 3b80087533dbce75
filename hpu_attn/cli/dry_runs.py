"""What the commands share that start a model on stand-ins for its cards."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from unittest.mock import patch

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.shapes import Workload
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime


@contextmanager
def on_stand_ins(profile_name: str) -> Iterator[None]:
    """Within it vLLM uses our plugin with this profile, and prints nothing to the output."""
    from hpu_attn.vllm_plugin.launch import opt_in_quietly

    with patch.dict(os.environ, HPU_ATTN_PROFILE=profile_name), redirect_stdout(sys.stderr):
        opt_in_quietly("cpu")  # So no card is taken, even where there is one.
        yield


def served_model(flags: list[str], profile_name: str) -> tuple[CardTime, Limits]:
    """What `serve` would design buckets by, with these flags. A pipeline's last stage counts."""
    from hpu_attn.cost.card import memory_of

    profile = load_profile(profile_name)
    with on_stand_ins(profile_name):
        from hpu_attn.vllm_plugin.probes.dry_run import config_of, dry_run

        with dry_run(config_of(flags, profile), profile, memory_of(profile)) as run:
            if run.shortage:
                raise InputError(
                    f"{flags[0]} does not fit. {run.shortage} `hpu-attn plan` says what would."
                )
            if run.limits.workload is not Workload.GENERATION:
                raise InputError(
                    f"{flags[0]} is a pooling model, and buckets are fitted only to traffic that "
                    "generates. `hpu-attn plan` shows how its steps are padded."
                )
            return run.stages[-1].runner.time.card, run.limits
