"""a study of ten analyses whose clients start once, beside ten separate runs"""

import tempfile
from pathlib import Path

import tomli_w

from benchmarks.measure import SILOFIT, command, medians, report, table

FORMULAS = [
    *(f"y ~ {' + '.join(f'x{n}' for n in range(count))}" for count in (1, 2, 5, 10)),
    "y ~ x0 * x1",
    "y ~ x0 + I(x0^2)",
    "y ~ ns(x0, 3) + x1",
    "y ~ x0 + (1 | site)",
    "abs(y) ~ x0 + x1",
    "y ~ . - x0",
]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [folder / f"site{number}.csv" for number in range(4)]
        for number, path in enumerate(paths):
            table(5000, 10, number).to_csv(path, index=False)
        analyses = [{"name": f"model {number}", "formula": each} for number, each in enumerate(FORMULAS)]
        (folder / "study.toml").write_text(tomli_w.dumps({"analysis": analyses}))
        fit = *SILOFIT, "fit", *paths, "--strategy", "exact", "--overwrite", "--out"
        runs = [command(*fit, folder / "one", "--formula", each) for each in FORMULAS]
        study = command(*fit, folder / "all", "--config", folder / "study.toml")
        took = medians({"study": study, "runs": lambda: [run() for run in runs]}, 2)
        report("ten analyses, four masked sites", took["study"], "ten runs", took["runs"], at_most=0.33)
