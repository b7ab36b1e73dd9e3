"""whole commands on 400 to 10,000,000 rows, start-up included, beside scripts that pool the same Parquet files"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import SILOFIT, command, medians, report, table

READ = "import sys, json, pandas as pd; tables = [pd.read_parquet(path) for path in sys.argv[2:]]\n"
STACK = READ + "x = pd.concat(tables, ignore_index=True); y = x.pop('y')\n"
JOIN = READ + "x = tables[0].merge(tables[1], on='id').drop(columns='id'); y = x.pop('y')\n"
SKLEARN = "from sklearn.linear_model import LinearRegression; slopes = LinearRegression().fit(x, y).coef_\n"
POLARS = (
    "import sys, json, numpy as np, polars as pl; x = pl.read_parquet(sys.argv[2:]); y = x['y'].to_numpy()\n"
    "x = x.with_columns(y=1.0).to_numpy(); slopes = np.linalg.solve(x.T @ x, y @ x)[:-1]\n"
)
GLUM = (
    "import glum; slopes = glum.GeneralizedLinearRegressor(family='{}', alpha=0, gradient_tol=1e-8).fit(x, y).coef_\n"
)
PANDAS_PREDICT = (
    "import sys, json, numpy as np, pandas as pd; model = json.load(open(sys.argv[1])); x = "
    "pd.read_parquet(sys.argv[2])\n"
    "z = np.column_stack([np.ones(len(x)), x[list(model['coefficients'])]])\n"
    "x['prediction'] = z @ [model['intercept'], *model['coefficients'].values()]\n"
    "reach = 1.96 * np.sqrt(model['inference']['sigma'] ** 2 + ((z @ model['covariance']['matrix']) * z).sum(axis=1))\n"
    "x.assign(lower=x.prediction - reach, upper=x.prediction + reach).to_csv(sys.argv[3], index=False)"
)
IMPORTS = "import flwr.app, grpc, pyarrow.parquet"
SAVE = "json.dump(slopes.tolist(), open(sys.argv[1], 'w'))"


def race(folder, paths, options, peers):
    works = {
        "silofit": command(*SILOFIT, "fit", *paths, "--target", "y", *options, "--out", folder / "out", "--overwrite")
    }
    works |= {
        name: command(sys.executable, "-c", script + SAVE, folder / name, *paths) for name, script in peers.items()
    }
    took = medians(works, 3)
    ours = list(json.loads((folder / "out" / "model.json").read_text())["coefficients"].values())
    for name in peers:
        np.testing.assert_allclose(ours, json.loads((folder / name).read_text()), atol=1e-6)
    return took


def starting(folder):
    paths = [folder / f"small{number}.parquet" for number in range(4)]
    for number, path in enumerate(paths):
        table(100, 5, number).to_parquet(path)
    fit = *SILOFIT, "fit", *paths, "--target", "y", "--strategy", "exact", "--out", folder / "out", "--overwrite"
    took = medians({"fit": command(*fit), "imports": command(sys.executable, "-c", IMPORTS)}, 9)
    report("exact, 400 rows in 4 files", took["fit"], "importing Flower, gRPC and Arrow", took["imports"], at_most=2)


def categories(folder):
    paths, random = [folder / f"coded{number}.parquet" for number in range(4)], np.random.default_rng(0)
    for number, path in enumerate(paths):
        levels = {f"c{n}": np.char.add("level ", random.integers(0, 180, 150_000).astype(str)) for n in range(4)}
        table(150_000, 5, number).assign(**levels).to_parquet(path)
    fit = *SILOFIT, "fit", *paths, "--target", "y", "--strategy", "exact", "--out", folder / "out", "--overwrite"
    took = medians({"all": command(*fit), "numbers": command(*fit, "--features", "x0,x1,x2,x3,x4")}, 3)
    report("600,000 rows, four categories of 180 levels", took["all"], "their 5 numbers", took["numbers"], at_most=2.5)


def predicting(folder):
    table(1_000_000, 10).to_parquet(path := folder / "new.parquet")
    command(*SILOFIT, "fit", path, "--target", "y", "--strategy", "exact", "--out", folder / "out", "--overwrite")()
    model, out = folder / "out" / "model.json", folder / "scores.csv"
    works = {
        "ours": command(*SILOFIT, "predict", model, path, "--interval", "--out", out),
        "pandas": command(sys.executable, "-c", PANDAS_PREDICT, model, path, out),
    }
    took = medians(works, 1)
    report("predict with intervals, 10 columns to CSV", took["ours"], "pandas", took["pandas"], at_most=0.5)


def ten_million(folder):
    paths = [folder / f"large{number}.parquet" for number in range(4)]
    for number, path in enumerate(paths):
        table(2_500_000, 50, number).to_parquet(path)
    took = race(folder, paths, ("--strategy", "exact"), {"polars": POLARS})
    report("exact, 10,000,000 × 50 in 4 files", took["silofit"], "polars", took["polars"], at_most=1.2)
    for path in paths:
        path.unlink()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        starting(folder)
        paths, random = [folder / f"site{number}.parquet" for number in range(4)], np.random.default_rng(9)
        for number, path in enumerate(paths):
            table(250_000, 50, number).eval("y = y / 4").assign(
                y=lambda rows: 1.0 * (rows.y > random.logistic(size=len(rows)))
            ).to_parquet(path)
        took = race(
            folder, paths, ("--strategy", "exact", "--family", "binomial"), {"glum": STACK + GLUM.format("binomial")}
        )
        report("logistic, 50 columns in 4 files", took["silofit"], "glum", took["glum"], at_most=1)
        for number, path in enumerate(paths):
            table(250_000, 50, number).to_parquet(path)
        peers = {"polars": POLARS, "glum": STACK + GLUM.format("normal"), "scikit-learn": STACK + SKLEARN}
        took = race(folder, paths, ("--strategy", "exact"), peers)
        for peer, most in (("polars", 2), ("glum", 1), ("scikit-learn", 1)):
            report("exact, 50 columns in 4 files", took["silofit"], peer, took[peer], at_most=most)
        ten_million(folder)
        categories(folder)
        predicting(folder)

        whole = table(1_000_000, 40).assign(id=[f"customer-{number}" for number in range(1_000_000)])
        whole.iloc[:, [*range(20), -2, -1]].to_parquet(paths[0])
        whole.iloc[:, [*range(20, 40), -1]].sample(frac=1, random_state=0).to_parquet(paths[1], index=False)
        took = race(folder, paths[:2], ("--mode", "vertical", "--id-column", "id"), {"join": JOIN + SKLEARN})
        report("vertical, 20 + 20 columns", took["silofit"], "pandas join and scikit-learn", took["join"], at_most=5)
