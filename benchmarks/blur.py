"""how often blurred intervals hold the truth, what subtraction still finds, and the cost of a ledger that grows"""

import io
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import silofit
from benchmarks.measure import report
from silofit.launch.local import local_sites
from silofit.launch.order import Launch
from silofit_client.tables.reading import Source
from silofit_common.design.blur import WEIGHTS_SD, Protection
from silofit_common.spec.job import make_job
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.study.folders import StudyFolder

CONSORTIA = 2000
SLOPE = 0.5
MODELS = {
    "linear": {"formula": "y ~ x + arm"},
    "linear, robust": {"formula": "y ~ x + arm", "errors": "hc1"},
    "logistic": {"formula": "event ~ x + arm", "family": "binomial"},
    "Cox": {"formula": "Surv(time, died) ~ x + arm"},
    "mixed, by patient": {"formula": "score ~ x + arm + (1 | patient)"},
}


def patients(random, count, visits):
    x, arm = random.normal(size=count), random.integers(2, size=count)
    eta = SLOPE * x + 0.3 * arm
    life, end = random.exponential(np.exp(-eta)), random.uniform(0.5, 3, count)
    table = pd.DataFrame({"patient": range(count), "x": x, "arm": arm, "y": random.normal(eta)})
    table = table.assign(
        event=1 * (random.logistic(size=count) < eta), time=np.minimum(life, end), died=1 * (life < end)
    )
    table = table.loc[table.index.repeat(visits)]
    return table.assign(score=table.y + random.normal(size=len(table)))


def blurred_fit(tables, options):
    """Fit with secret weights. The guards are off, since only the weights matter here."""
    study = Study.of(make_job(**options))
    sources = {name: Source(table) for name, table in tables.items()}
    with local_sites(sources, Launch(runtime="inline"), []) as sites, closing(StudyFolder(None, study)) as folder:
        sites.participants = replace(sites.convene(study), protections={UNNAMED: Protection(rows="any")})
        return sites.analyse(UNNAMED, folder.store(UNNAMED))


def covers(name, seed):
    random = np.random.default_rng(seed)
    tables = {f"site{size}": patients(random, size, 3 if "mixed" in name else 1) for size in (150, 100, 50)}
    with redirect_stderr(io.StringIO()):
        model = blurred_fit(tables, MODELS[name])
    line = next(each for each in model.coefficient_lines() if each.term == "x")
    return model.blurred and line.low < SLOPE < line.high


def found_by_subtraction(people, draws, trials=20_000):
    """The R² of a newcomer's value with the best guess at it: her group's blurred mean, less the earlier exact one."""
    random = np.random.default_rng(0)
    values = random.normal(size=(trials, people + 1))
    guesses = np.zeros(trials)
    for _ in range(draws):
        weights = random.gamma(WEIGHTS_SD**-2, WEIGHTS_SD**2, values.shape)
        guesses += (people + 1) * np.average(values, 1, weights) - values[:, 1:].sum(axis=1)
    return np.corrcoef(guesses, values[:, 0])[0, 1] ** 2


def registry(random, count):
    table = pd.DataFrame(random.normal(size=(count, 10))).add_prefix("x")
    table = table.mask(random.random(table.shape) < 0.03)
    return table.assign(
        y=random.normal(size=count), ward=random.choice([*"abcd"], count), age=random.uniform(20, 90, count)
    )


def seconds_on_a_growing_ledger(seed, studies=50):
    """Time the same study as the fifth and as the last, on copies of one ledger. Others fill it in between."""
    random = np.random.default_rng(seed)
    tables = {f"site{size}": registry(random, size) for size in (600, 350, 150)}
    seconds = []
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        (policy := Path(folder) / "policy.toml").touch()
        ledger = policy.with_name("ledger.sqlite")
        for number in range(1, studies + 1):
            if number in (5, studies):
                before = ledger.read_bytes()
                start = time.process_time()
                for _ in range(5):
                    silofit.fit(tables, formula="y ~ x0 + x1 + x2 + ward", policy=policy, runtime="inline")
                    ledger.write_bytes(before)
                seconds.append((time.process_time() - start) / 5)
            terms = " + ".join(f"x{each}" for each in random.choice(range(3, 10), 3, replace=False))
            where = [None, None, "age > 50", "age < 80"][random.integers(4)]
            silofit.fit(tables, formula=f"y ~ {terms} + ward", where=where, policy=policy, runtime="inline")
    return seconds


def main(consortia=CONSORTIA):
    with ProcessPoolExecutor(2) as pool:
        for name in MODELS:
            share = np.mean(list(pool.map(partial(covers, name), range(consortia), chunksize=50)))
            print(f"  {name}: {share:.1%} of {consortia:,} blurred 95% intervals hold the truth", flush=True)
    for draws in (1, 12):
        shares = ", ".join(f"{found_by_subtraction(people, draws):.2f}" for people in (10, 30, 300))
        print(f"  R² of subtraction in groups of 10, 30 and 300, after {draws} draws: {shares}")
    fifth, last = np.mean([seconds_on_a_growing_ledger(seed) for seed in range(3)], axis=0)
    report("the 50th study on a ledger", last, "the fifth", fifth, at_most=1.5)
