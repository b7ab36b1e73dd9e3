"""what a site's guards cost: whole commands with the standard policy and a new ledger, beside the same with none"""

import tempfile
from itertools import combinations
from pathlib import Path

import tomli_w

from benchmarks.measure import SILOFIT, command, medians, report, table


def with_and_without(folder, rows, features, job, repeats):
    paths = [folder / f"site{number}.parquet" for number in range(4)]
    for number, path in enumerate(paths):
        table(rows // 4, features, number).to_parquet(path)
    (policy := folder / "policy.toml").touch()
    fit = *SILOFIT, "fit", *paths, *job, "--strategy", "exact", "--out", folder / f"out{rows}", "--overwrite"

    def guarded():
        (folder / "ledger.sqlite").unlink(missing_ok=True)
        command(*fit, "--policy", policy)()

    return medians({"plain": command(*fit), "guarded": guarded}, repeats)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        took = with_and_without(folder, 1_000_000, 50, ("--target", "y"), 7)  # a small difference needs many
        report("exact, 1,000,000 × 50", took["guarded"], "with no policy", took["plain"], at_most=1.25)

        terms = [" + ".join(f"x{n}" for n in each) for each in combinations(range(10), 3)][::6]
        filters = [{}, {"where": "x0 > 0"}, {"where": "x1 < 0.5"}]
        jobs = [{"formula": f"y ~ {each}"} | where for each in terms for where in filters]
        analyses = [{"name": f"model {number}"} | job for number, job in enumerate(jobs)]
        (folder / "study.toml").write_text(tomli_w.dumps({"analysis": analyses}))
        took = with_and_without(folder, 150_000, 10, ("--config", folder / "study.toml"), 2)
        report(
            f"{len(analyses)} analyses of 150,000 rows", took["guarded"], "with no policy", took["plain"], at_most=1.25
        )
        print(f"  their ledger, of four sites: {(folder / 'ledger.sqlite').stat().st_size / 1e6:.1f} MB (target 10)")
