"""the strategies on synthetic(α, β) with stragglers: 10 of 30 sites a round, B = 10, E = 20, 100 rounds, 3 seeds"""

import numpy as np

from silofit.compare import generate
from silofit.compare.comparison import compare
from silofit.compare.settings import settings_from
from silofit_client.tables.reading import Source
from silofit_common.console import stay_quiet

JOB = {
    "target": "y",
    "strategy": "fedavg,fedprox,fedsgd,fedsvrg,exact",
    "fraction": 0.34,
    "batch_size": 10,
    "local_epochs": 20,
    "mu": 1,
}
SHAPES = (0, 0.5, 1)


def main():
    cells = {}
    for shape in SHAPES:
        sources = {name: Source(table) for name, table in generate.synthetic(shape, shape).named.items()}
        for result in compare(
            sources, settings_from(None, JOB | {"backend": "numba"}, "0,0.5,0.9"), 3, stay_quiet, alone=False
        ):
            if result.kind == "federated":
                late = [point.excess_loss for point in result.curve[-20:]] or [np.inf]
                cells.setdefault(result.label, {}).setdefault(shape, []).append((np.mean(late), np.std(late)))
    print(
        "Loss above the pooled fit's over the last 20 rounds: mean ± sd between rounds, each the median of the seeds."
    )
    print("| Setting | " + " | ".join(f"synthetic({shape}, {shape})" for shape in SHAPES) + " |")
    for label, row in cells.items():
        middles = (np.median(row[shape], axis=0) for shape in SHAPES)
        texts = (f"{mean:.0%} ± {sd:.0%}" if mean > 0.01 else f"{max(mean, 0):.0e}" for mean, sd in middles)
        print(f"| {label} | {' | '.join(texts)} |")
