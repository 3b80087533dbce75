"""Hold a tiny model of each family, and each field of its configuration, against transformers.

It exits with 1 if a model is served wrong, or fails after start-up. To try a family that is
refused as unverified, set HPU_ATTN_ALLOW_UNVERIFIED_MODEL=true.
"""

import argparse
import os
import sys

from hpu_attn.vllm_plugin.launch import opt_in_quietly


def main():
    parser = argparse.ArgumentParser(prog="python -m scripts.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--model-impl", default="auto", choices=["auto", "transformers"])
    parser.add_argument("--page", action="store_true", help="write their rows of docs/models.md")
    options = parser.parse_args()
    if options.page and options.model_impl != "auto":
        parser.error("--page needs --model-impl auto.")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    opt_in_quietly("cpu")

    import transformers

    from scripts.sweep.family import sweep
    from scripts.sweep.page import write_tables
    from scripts.sweep.tiny import all_families
    from scripts.sweep.trial import short_collections

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    families = {family.model_type: family for family in all_families()}
    if unknown := set(options.types) - set(families):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(families)}.")
    results = []
    for model_type in options.types or families:
        with short_collections():
            results.append(sweep(families[model_type], model_impl=options.model_impl))
        _show(results[-1])
    if options.page:
        write_tables(results)
    return int(any(result.faults() for result in results))


def _show(result):
    served = sum(outcome.verdict == "served" for outcome in result.variants.values())
    print(f"{result.model_type}: {result.base.verdict} ({result.base.detail}); {served} variants")
    for name, outcome in result.variants.items():
        if outcome.verdict != "served":
            print(f"    {name}: {outcome.verdict} ({outcome.detail})")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
