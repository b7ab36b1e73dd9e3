"""Timing, and the data that is timed."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import USER_ENVIRONMENT
from silofit_server.session.progress import Progress

SILOFIT = [sys.executable, "-m", "silofit"]


def medians(works, repeats):
    """The median seconds of each piece of work. They take turns, after one untimed pass, so noise meets them alike."""
    seconds = {name: [] for name in works}
    for _ in range(repeats + 1):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def command(*words):
    return lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True, env=USER_ENVIRONMENT)


def answering_all(folder):
    """The options of a client that needs no approval, and has the standard guards."""
    policy = Path(tempfile.mkdtemp(dir=folder)) / "policy.toml"
    policy.write_text("require_approval = false")
    return "--insecure", "--policy", policy


def shown(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def report(what, ours, peer, theirs, at_least=None, at_most=None):
    """One line with both medians and their ratio: a speed-up if `at_least` is given, and otherwise a share of time."""
    ratio = f"{ours / theirs:.2f}× its time" if at_most or ours > theirs else f"{theirs / ours:,.1f}× faster"
    target = ""
    if at_least or at_most:
        met = theirs / ours >= at_least if at_least else ours / theirs <= at_most
        target = f"  (target {at_least or at_most:,}×: {'met' if met else 'MISSED'})"
    print(f"  {what}: {shown(ours)}; {peer}: {shown(theirs)}; {ratio}{target}", flush=True)


def table(rows, features, seed=0, prefix="x"):
    random = np.random.default_rng(seed)
    x = random.normal(0.1 * seed, 1, (rows, features))
    return pd.DataFrame(x).add_prefix(prefix).assign(y=x @ np.linspace(-1, 1, features) + random.normal(size=rows))


class Clock(Progress):
    """Notes when each round ends."""

    def __init__(self):
        self.times = []

    def round(self, done, total, loss, name="loss"):
        self.times.append(time.perf_counter())

    def median_round(self):
        return float(np.median(np.diff(self.times)))
