"""Runs benchmark suites, each in a fresh process: python benchmarks/run.py [SUITE ...]"""

import argparse
import importlib
import subprocess
import sys

from harness import THREADS, cpu_name

CPU_SUITES = [
    "prefill",
    "precision",
    "precision_quality",
    "patterns",
    "any_mask",
    "flex",
    "decode",
    "training",
    "generation",
    "cache_quality",
    "models",
    "one_line",
    "activated",
    "ring",
    "command",
]


def run_suite(name: str) -> None:
    import torch

    import causal_attention
    from causal_attention._library import INSTRUCTION_SET

    torch.set_num_threads(THREADS)
    causal_attention.set_num_threads(THREADS)
    print(f"\n## {name}\n\n{cpu_name()}, {INSTRUCTION_SET}, {THREADS} threads", flush=True)
    del sys.argv[1:]  # a suite may have options of its own
    importlib.import_module(name).main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"{', '.join(CPU_SUITES)} (the default) or gpu")
    suites = parser.parse_args().suites or CPU_SUITES
    if unknown := set(suites) - {*CPU_SUITES, "gpu"}:
        parser.error(f"no suite is called {min(unknown)}")
    if len(suites) == 1:
        return run_suite(suites[0])
    for name in suites:
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
