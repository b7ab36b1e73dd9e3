import argparse
import importlib
import os
import platform

SPEED = [
    "epoch",
    "rounds",
    "masking",
    "commands",
    "models",
    "guards",
    "whole_study",
    "slow_links",
    "memory",
    "superlink",
]
OTHERS = ["scale", "many_sites", "accuracy", "transfer", "study", "privacy", "imputation", "few_sites", "blur"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"any of {', '.join(SPEED + OTHERS)}; default: the first ten"
)
names = parser.parse_args().names or SPEED
if unknown := set(names) - {*SPEED, *OTHERS}:
    parser.error(f"there is no benchmark '{unknown.pop()}'")
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
for name in names:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__}", flush=True)
    module.main()
