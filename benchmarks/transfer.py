"""test MSE of transfer and of adapt, beside what a site could do alone"""

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import silofit
from silofit.compare import generate
from support.tables import DATA
from support.views import latent_views


def errors(source, learner, test):
    model = silofit.fit({"source": source, "learner": learner}, "y", mode="transfer", id_column="id")
    columns, own = list(model.coefficients), learner.dropna()
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 5, 33))).fit(own[columns], own.y)
    unlimited = LinearRegression().fit(test[columns], test.y)
    return [
        np.mean((each - test.y) ** 2)
        for each in (model.predict(test), ridge.predict(test[columns]), unlimited.predict(test[columns]))
    ]


def wine_views(seed):
    table = (
        pd.read_csv(DATA / "wine" / "white.csv", sep=";")
        .rename(columns={"quality": "y"})
        .sample(frac=1, random_state=seed)
    )
    features, table = list(table.columns[:-1]), table.assign(id=range(len(table)))
    own = table[["id", *features[::2], "y"]]
    return (
        table[["id", *features[1::2], "y"]][:3000],
        pd.concat([own[:300].assign(y=np.nan), own[3000:3030]]),
        own[3030:],
    )


def show(what, views):
    ours, ridge, unlimited = np.mean([errors(*views(seed)) for seed in range(20)], axis=0)
    gap = (ridge - ours) / (ridge - unlimited)
    print(
        f"  {what}: transfer {ours:.3f}, ridge alone {ridge:.3f}, unlimited labels {unlimited:.3f}; gap "
        f"closed {gap:.0%}"
    )


def main():
    show("related source", lambda seed: latent_views(seed, related=True))
    show("unrelated source", lambda seed: latent_views(seed, related=False))
    if DATA:
        show("white wine, alternate columns", wine_views)
    found = []
    for seed in range(6):
        tables = [pd.DataFrame(each) for each in generate.linear(12, {"concept-shift": 0.5}, seed, 12 * 240, 10).tables]
        shared = silofit.fit([table[:40] for table in tables], "y", strategy="exact")
        for table in tables:
            models = silofit.adapt(shared, table[:40]), shared, silofit.fit(table[:40], "y", strategy="exact")
            found.append([np.mean((model.predict(table[40:]) - table.y[40:]) ** 2) for model in models])
    print("  concept shift: adapted {:.2f}, shared {:.2f}, own fit {:.2f}".format(*np.mean(found, axis=0)))
