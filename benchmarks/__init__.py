"""Speed, scale and accuracy, each beside its peer in one run. `python -m benchmarks --help` lists them."""

import os
import sys
from pathlib import Path

import silofit_common  # noqa: F401  (switches off Flower's telemetry, for the peers too)

# What a user's shell would give a command. This process itself keeps to one BLAS thread.
USER_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the data sets and oracles in tests/support
