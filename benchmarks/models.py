"""a Cox model beside R's fread and coxph, and a spline by a factor beside glum, as whole commands"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import SILOFIT, command, medians, report, table

COXPH = """
library(survival); paths <- commandArgs(TRUE)
d <- data.table::rbindlist(lapply(paths[-1], data.table::fread), idcol = "site")
fit <- coxph(reformulate(c(paste0("x", 0:19), "strata(site)"), "Surv(time, died)"), d)
writeLines(format(coef(fit), digits = 15), paths[1])
"""
SPLINED = "y ~ bs(x0, df = 5) * ward + x1 + x2"
GLUM = """
import sys, glum, pandas as pd
rows = pd.concat(map(pd.read_parquet, sys.argv[2:]), ignore_index=True).astype({"ward": "category"})
formula = "y ~ bs(x0, df=5) * ward + x1 + x2"
fit = glum.GeneralizedLinearRegressor(formula=formula, alpha=0, drop_first=True).fit(rows)
open(sys.argv[1], "w").write(str(fit.coef_table()["x1"]))
"""


def followed(rows, features, seed):
    random = np.random.default_rng(100 + seed)
    made = table(rows, features, seed)
    event, end = 500 * random.exponential(size=rows) / np.exp(made.pop("y") / 6), random.uniform(0, 1000, rows)
    return made.assign(time=np.minimum(event, end) + 0.001, died=1 * (event <= end))


def cox(folder):
    paths = [folder / f"site{number}.csv" for number in range(4)]
    for number, path in enumerate(paths):
        followed(100_000, 20, number).round(5).to_csv(path, index=False)
    formula = f"Surv(time, died) ~ {' + '.join(f'x{n}' for n in range(20))}"
    works = {
        "ours": command(*SILOFIT, "fit", *paths, "--formula", formula, "--out", folder / "out", "--overwrite"),
        "R": command("Rscript", "-e", COXPH, folder / "r.txt", *paths),
    }
    took = medians(works, 3)
    ours = json.loads((folder / "out" / "model.json").read_text())["coefficients"]
    np.testing.assert_allclose(list(ours.values()), np.loadtxt(folder / "r.txt"), atol=1e-5)
    report("Cox, 400,000 × 20 from CSV", took["ours"], "R", took["R"], at_most=1)


def spline_by_factor(folder):
    paths, random = [folder / f"site{number}.parquet" for number in range(4)], np.random.default_rng(0)
    for number, path in enumerate(paths):
        wards = np.char.add("ward ", random.integers(0, 63, 150_000).astype(str))
        table(150_000, 3, number).assign(ward=wards).to_parquet(path)
    works = {
        "ours": command(*SILOFIT, "fit", *paths, "--formula", SPLINED, "--out", folder / "out", "--overwrite"),
        "glum": command(sys.executable, "-c", GLUM, folder / "glum.txt", *paths),
    }
    took = medians(works, 3)
    ours = json.loads((folder / "out" / "model.json").read_text())["coefficients"]
    # The knots differ a little.
    np.testing.assert_allclose(ours["x1"], float((folder / "glum.txt").read_text()), atol=1e-4)
    report(f"a spline by a factor, {len(ours)} terms on 600,000 rows", took["ours"], "glum", took["glum"], at_most=1)


def main():
    with tempfile.TemporaryDirectory() as name:
        if shutil.which("Rscript"):
            cox(Path(name))
        else:
            print("  The Cox model's peer needs R, with the packages survival and data.table.")
        spline_by_factor(Path(name))
