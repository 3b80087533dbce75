"""The card that a command estimates for, where none need be present."""

import argparse

from hpu_attn.config.settings import Settings

_ASSUMED = "gaudi3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", help=f"default: HPU_ATTN_PROFILE, or else {_ASSUMED}")


def profile_of(args: argparse.Namespace, settings: Settings) -> str:
    """A profile's name or path."""
    return args.profile or settings.profile or _ASSUMED


def notices(args: argparse.Namespace, settings: Settings) -> list[str]:
    if args.profile or settings.profile:
        return []
    return ["No profile is given, so this assumes a Gaudi 3. For a Gaudi 2, add --profile gaudi2."]
