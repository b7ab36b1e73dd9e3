"""a site's peak memory under --memory 400MB, and that of predict, for 2,000,000 × 50 and for ten times that"""

import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.federations import running
from benchmarks.measure import SILOFIT, answering_all, table
from benchmarks.models import followed
from benchmarks.scale import peak_megabytes
from support.processes import free_address


def watched(*words):
    """The seconds and the peak megabytes of a command."""
    start, peak, process = time.perf_counter(), 0.0, subprocess.Popen(list(map(str, words)), stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, peak_megabytes(process))
        time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


STUDY = """
[[analysis]]
name = "table1"
describe = ["x0", "x1", "x2", "x3", "x4", "ward"]
by = "died"
[[analysis]]
name = "imputed"
formula = "died ~ x0 + x1 + x2 + x3 + x4 + ward"
family = "binomial"
missing = "impute"
imputations = 2
[[analysis]]
name = "cox"
formula = "Surv(time, died) ~ x1 + x2 + x3 + x4 + ward"
"""


def ordinary_study():
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), followed(5_000_000, 5, 0)
        wards = pd.Categorical.from_codes(rows.index % 3, ["east", "north", "west"])
        rows.assign(x0=rows.x0.where(rows.index % 20 > 0), ward=wards).to_parquet(data := folder / "site.parquet")
        (folder / "study.toml").write_text(STUDY)
        job = "--config", folder / "study.toml", "--sites", 1, "--out", folder / "out", "--round-timeout", 3600
        with running([[*SILOFIT, "server", "--listen", address := free_address(), "--insecure", *job]]):
            seconds, peak = watched(
                *SILOFIT, "client", data, "--server", address, *answering_all(folder), "--memory", "400MB"
            )
    print(f"  Table 1, an imputed model and a Cox model of 5,000,000 rows: {peak:.0f} MB (target 400), {seconds:.0f} s")


def main():
    ordinary_study()
    with tempfile.TemporaryDirectory() as name:
        folder, took = Path(name), []
        table(1_000_000, 50).to_parquet(first := folder / "part.parquet")
        for millions in (2, 20):
            (data := folder / f"rows{millions}").mkdir()
            for number in range(millions):
                (data / f"{number}.parquet").hardlink_to(first)
            job = "--target", "y", "--strategy", "exact", "--sites", 1, "--out", folder / "out", "--overwrite"
            with running([[*SILOFIT, "server", "--listen", address := free_address(), "--insecure", *job]]):
                seconds, peak = watched(
                    *SILOFIT, "client", data, "--server", address, *answering_all(folder), "--memory", "400MB"
                )
            took.append(seconds)
            print(f"  a site of {millions},000,000 rows: {peak:.0f} MB (target 400), {seconds:.1f} s", flush=True)
        print(f"  ten times the rows take {took[1] / took[0]:.1f}× the time (target 12×)")
        for data, rows in ((first, "1,000,000"), (folder / "rows2", "2,000,000")):
            _, peak = watched(*SILOFIT, "predict", folder / "out", data, "--interval", "--out", folder / "scores.csv")
            print(f"  predict, {rows} rows: {peak:.0f} MB", flush=True)
