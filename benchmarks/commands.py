"""whole commands on 1,000,000 rows, start-up included, beside scripts that pool the same Parquet files"""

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
STATSMODELS = "import statsmodels.api as sm; slopes = sm.OLS(y, sm.add_constant(x)).fit().params.to_numpy()[1:]\n"
SAVE = "json.dump(slopes.tolist(), open(sys.argv[1], 'w'))"


def race(folder, paths, options, peers):
    works = {
        "silofit": command(*SILOFIT, "fit", *paths, "--target", "y", *options, "--out", folder / "out", "--overwrite")
    }
    works |= {
        name: command(sys.executable, "-c", script + SAVE, folder / name, *paths) for name, script in peers.items()
    }
    took = medians(works, 5)
    ours = list(json.loads((folder / "out" / "model.json").read_text())["coefficients"].values())
    for name in peers:
        np.testing.assert_allclose(ours, json.loads((folder / name).read_text()), atol=1e-7)
    return took


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [folder / f"site{number}.parquet" for number in range(4)]
        for number, path in enumerate(paths):
            table(250_000, 50, number).to_parquet(path)
        took = race(
            folder, paths, ("--strategy", "exact"), {"sklearn": STACK + SKLEARN, "statsmodels": STACK + STATSMODELS}
        )
        report("exact, 50 columns in 4 files", took["silofit"], "scikit-learn", took["sklearn"], at_most=1)
        report("exact, 50 columns in 4 files", took["silofit"], "statsmodels", took["statsmodels"], at_most=0.5)

        (policy := folder / "policy.toml").write_text('disclosure = "refuse"')
        fit = *SILOFIT, "fit", *paths, "--target", "y", "--strategy", "exact", "--out", folder / "out", "--overwrite"

        def guarded():
            (folder / "ledger.sqlite").unlink(missing_ok=True)
            command(*fit, "--policy", policy)()

        took = medians({"guarded": guarded, "plain": command(*fit)}, 7)
        report(
            "exact, with every guard and a new ledger", took["guarded"], "with no policy", took["plain"], at_most=1.15
        )

        whole = table(1_000_000, 40).assign(id=[f"customer-{number}" for number in range(1_000_000)])
        whole.iloc[:, [*range(20), -2, -1]].to_parquet(paths[0])
        whole.iloc[:, [*range(20, 40), -1]].sample(frac=1, random_state=0).to_parquet(paths[1], index=False)
        took = race(folder, paths[:2], ("--mode", "vertical", "--id-column", "id"), {"join": JOIN + SKLEARN})
        report("vertical, 20 + 20 columns", took["silofit"], "pandas join and scikit-learn", took["join"], at_most=5)
