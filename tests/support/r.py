"""Run a script in R, beside a fitted model as `fit` and its pooled rows as `d`."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import silofit
from support.followed import treated_by_choice

NEEDS_R = [pytest.mark.thorough, pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")]
OPENING = """
source("out/silofit.R"); fit <- read_silofit("out"); d <- read.csv("d.csv"); tight <- glm.control(1e-14, 100)
same <- function(a, b, tolerance = 1e-6) {
  if (!isTRUE(all.equal(a, b, tolerance = tolerance, check.attributes = FALSE))) {
    print(a); print(b); stop(deparse1(substitute(a)), " differs")
  }
}
refused <- function(call, why) {
  said <- tryCatch({ print(call); "no error" }, error = conditionMessage)
  if (!grepl(why, said, fixed = TRUE)) stop(deparse1(substitute(call)), " gave: ", said)
}
"""


def in_r(folder, script, packages=(), table=None, **job):
    table = treated_by_choice() if table is None else table
    table.to_csv(folder / "d.csv", index=False)
    model = silofit.fit(table, site_column="site", out=folder / "out", **job)
    needs = "".join(f"if (!requireNamespace('{each}')) quit(status = 77)\n" for each in ("jsonlite", *packages))
    (folder / "check.R").write_text(needs + OPENING + script)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["Rscript", "check.R"], cwd=folder, capture_output=True, text=True, env=os.environ | {"PATH": path}, check=False
    )
    if done.returncode == 77:
        pytest.skip(f"R lacks jsonlite or one of {packages}")
    assert done.returncode == 0, done.stdout + done.stderr
    return model


@cache
def patients():
    """`treated_by_choice`, with a column for each kind of model."""
    table = treated_by_choice()
    random = np.random.default_rng(5)
    rows = len(table)
    trials = random.integers(1, 5, rows)
    return table.assign(
        w=random.uniform(0.5, 3, rows).round(2),
        trials=trials,
        hits=random.binomial(trials, 0.4),
        visits=random.negative_binomial(2, 2 / (2 + np.exp(0.02 * (table.age - 60) + 1))),
        grade=np.digitize(random.logistic(0.03 * (table.age - 60)), [-1, 0.3, 1.5]) + 1,
        gappy=table.bmi.where(random.random(rows) > 0.2),
        ward=random.choice([1, 2, 10], rows, p=[0.6, 0.3, 0.1]),
        side=random.choice([1, 2], rows, p=[0.8, 0.2]),
    )


# For each kind of model: silofit's job, and R's own fit to `patients()`.
MODELS = {
    "linear": ({"formula": "cost ~ age * arm + stage"}, "lm(cost ~ age * arm + stage, d)"),
    "logged": ({"formula": "log(cost + 1) ~ age + arm"}, "lm(log(cost + 1) ~ age + arm, d)"),
    "site effects": ({"formula": "cost ~ age + arm", "site_effects": True}, "lm(cost ~ 0 + site + age + arm, d)"),
    "probit": (
        {"formula": "relapsed ~ age + arm", "family": "binomial", "link": "probit"},
        'glm(relapsed ~ age + arm, binomial("probit"), d, control = tight)',
    ),
    "trials": (
        {"formula": "cbind(hits, trials - hits) ~ age + arm", "family": "binomial"},
        "glm(cbind(hits, trials - hits) ~ age + arm, binomial, d, control = tight)",
    ),
    "weighted poisson": (
        {"formula": "stays ~ age + arm", "family": "poisson", "weights": "trials", "errors": "classical"},
        "glm(stays ~ age + arm, poisson, d, trials, control = tight)",
    ),
    "gamma": ({"formula": "cost ~ age + arm", "family": "gamma"}, "glm(cost ~ age + arm, Gamma, d, control = tight)"),
    "log link": (
        {"formula": "cost ~ age + arm", "link": "log"},
        'glm(cost ~ age + arm, gaussian("log"), d, control = tight)',
    ),
    "negative binomial": (
        {"formula": "visits ~ age + arm", "family": "negative-binomial"},
        "MASS::glm.nb(visits ~ age + arm, d, control = glm.control(1e-12, 100))",
    ),
}
