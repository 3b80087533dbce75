"""Runs the Python compiler passes of Habana's bridge on the graphs that hpu_attn compiles.

The passes are imported in place from a checkout of HabanaAI/gaudi-pytorch-bridge, and the CPU runs
what they produce. The exit status is 1 after a crash, a fallback, a split graph, a copied cache or
a wrong result, and also if one of the planted faults goes unnoticed.
"""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def install_bridge(checkout: Path) -> None:
    """The mode must be set before torch is imported, which is why nothing above imports it."""
    os.environ.update(PT_HPU_LAZY_MODE="0", BRIDGE_CHECKOUT=str(checkout.resolve()))
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", TQDM_DISABLE="1")
    sys.path[:0] = [str(ROOT / "tests/doubles"), str(ROOT)]
    import_module("tests.doubles.stand_in")
    from scripts.bridge_cases.findings import verdicts
    from tests.doubles import bridge, partitions, processes

    os.environ["PYTHONPATH"] = str(processes.STARTUP)  # for the processes that vLLM starts
    bridge.install(checkout, lambda module: verdicts.append(partitions.judge(module)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of HabanaAI/gaudi-pytorch-bridge")
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="run the cases with TEXT in the name"
    )
    args = parser.parse_args()
    if not (args.checkout / "scripts/hpu_op.yaml").is_file():
        parser.error(f"{args.checkout} is no checkout of the bridge: it lacks scripts/hpu_op.yaml.")
    install_bridge(args.checkout)
    from scripts.bridge_cases import library, models, pooling, towers
    from scripts.bridge_cases.findings import counts, findings_of
    from scripts.bridge_cases.planted import PLANTED

    cases = library.CASES | models.CASES | pooling.CASES | towers.CASES
    if not (chosen := {name: case for name, case in cases.items() if args.k in name}):
        parser.error(f"No case has {args.k!r} in its name. They are: {'; '.join(cases)}.")

    failed = False
    for case, words in PLANTED.items():
        findings = "\n".join(findings_of(case))
        caught = all(word in findings for word in words)
        failed |= not caught
        print(f"{'caught' if caught else 'MISSED':7}planted {case.__name__.replace('_', ' ')}")
        if not caught:
            print(findings)
    for name, case in chosen.items():
        findings = findings_of(case)
        failed |= bool(findings)
        print(f"{'FAILED' if findings else 'ok':7}{name}: {counts()}", flush=True)
        for finding in findings:
            print(" " * 7 + finding)
    return failed


if __name__ == "__main__":
    sys.exit(main())
