"""memory, growth at ten times the size, and many sites"""

import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.federations import JOB, local_round, site_files
from benchmarks.measure import SILOFIT, shown, table
from silofit.launch.local import launch_model
from silofit.launch.order import Launch
from silofit_client.tables.reading import Source
from silofit_common.spec.job import make_job
from silofit_server.session.progress import Progress


def peak_megabytes(process):
    """Linux keeps each process's high-water mark."""
    try:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    except OSError:
        return 0.0
    return max((int(line.split()[1]) / 1000 for line in lines if line.startswith("VmHWM")), default=0.0)


def whole_fit(paths, *options):
    """The seconds of a `silofit fit` command, and the peak megabytes of its server and of its largest site."""
    with tempfile.TemporaryDirectory() as out:
        start, server, site = time.perf_counter(), 0.0, 0.0
        fit = psutil.Popen(
            [*SILOFIT, "fit", *paths, "--target", "y", "--out", out, *options],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while fit.poll() is None:
            server = max(server, peak_megabytes(fit))
            site = max([site, *map(peak_megabytes, fit.children(recursive=True))])
            time.sleep(0.05)
        assert fit.returncode == 0
        return time.perf_counter() - start, server, site


def growth(what, small, large):
    ratios = ", ".join(
        f"{name} {b / a:.1f}×"
        for name, a, b in zip(("time", "server memory", "site memory"), small, large, strict=True)
    )
    print(f"  ten times the {what}: {ratios} (target 12×)", flush=True)


def rows():
    with tempfile.TemporaryDirectory() as name:
        large, small = table(1_000_000, 50), Path(name) / "small.parquet"
        large[:100_000].to_parquet(small)
        large.to_parquet(parquet := Path(name) / "large.parquet")
        large[:400_000].round(6).to_csv(text := Path(name) / "large.csv", index=False)
        runs = {}
        for path, count, strategy in (
            (parquet, 1_000_000, "fedavg"),
            (parquet, 1_000_000, "exact"),
            (text, 400_000, "exact"),
        ):
            runs[strategy] = whole_fit([path], "--strategy", strategy, "--rounds", "5")
            allowed = 2.5 * count * 51 * 8 / 1e6 + 300
            print(
                f"  a site with {count:,} × 50 from {path.suffix}, {strategy}: {runs[strategy][2]:.0f} MB "
                f"(target {allowed:.0f} MB)",
                flush=True,
            )
        growth("rows (FedAvg, 100,000 to 1,000,000)", whole_fit([small], "--rounds", "5"), runs["fedavg"])


class Memory(Progress):
    def __init__(self):
        self.at = {}

    def round(self, done, total, loss, name="loss"):
        if done in (1000, total):
            self.at[done] = psutil.Process().memory_info().rss / 1e6


def main():
    rows()
    quick = "--local-epochs", "1", "--runtime", "grpc"
    with site_files(200) as paths:
        growth(
            "rounds (100 to 1,000, masked)",
            *(whole_fit(paths[:4], *quick, "--rounds", each) for each in ("100", "1000")),
        )
        for secure in ("off", "on"):
            runs = (whole_fit(paths[:count], *quick, "--rounds", "20", "--secure", secure) for count in (10, 100))
            growth(f"sites (10 to 100, --secure {secure})", *runs)
        print(
            f"  200 gRPC sites: {shown(local_round(paths, 6, secure='off'))} a round, "
            f"{shown(local_round(paths, 4))} masked",
            flush=True,
        )
        with tempfile.TemporaryDirectory() as out:
            launch_model(
                {p.stem: Source(p) for p in paths[:2]},
                make_job(rounds=10_000, **JOB),
                Launch(runtime="grpc", out=Path(out), progress=(memory := Memory())),
            )
        print(f"  server memory: {memory.at[1000]:.1f} MB after 1,000 rounds, {memory.at[10_000]:.1f} MB after 10,000")
