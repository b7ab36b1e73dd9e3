"""The tables behind the outputs that are recorded in tests/formats. Changing them would void the record."""

import hashlib

import numpy as np
import pandas as pd


def wards(count=4, rows=120):
    random, sites = np.random.default_rng(20), {}
    for index in range(count):
        size = rows + 17 * index
        age, dose = 30 + 5 * index + 40 * random.random(size), (2 + index) * random.random(size) ** 2
        ward, grade = (np.array(levels)[(3 * random.random(size)).astype(int)] for levels in ([*"enw"], [1, 2, 10]))
        noise = (random.random(size) - 0.5) / (0.1 + random.random(size))
        y = 4 + 0.3 * age - 1.5 * dose + 2 * (ward == "w") + 0.1 * grade + 0.3 * index + noise
        sites[f"site{index}"] = pd.DataFrame({"age": age, "dose": dose, "ward": ward, "grade": grade, "y": y})
    return sites


def gaps():
    sites = wards()
    sites["site0"].loc[:19, "dose"] = -9
    sites["site1"].loc[5:11, "age"] = np.nan
    sites["site3"].loc[:9, "ward"] = None
    return sites


def dependent():
    return {name: table.assign(both=table.age + table.dose) for name, table in wards().items()}


def powers():
    x = 5 + 4 * np.random.default_rng(21).random(90)
    table = pd.DataFrame(np.cumprod(np.tile(x, (6, 1)), axis=0).T).add_prefix("x").assign(y=1 / x)
    return {f"site{n}": table[n::3] for n in range(3)}


def large():
    return wards(3, rows=90_000)


def parties():
    table = pd.concat(wards().values(), ignore_index=True).rename_axis("id").reset_index()
    return {"bank": table[["id", "age", "y"]][40:], "shop": table[["id", "dose", "ward"]][:-30][::-1]}


def pupils():
    table = pd.concat(wards().values(), ignore_index=True).rename_axis("id").reset_index()
    learner = table[["id", "age", "ward", "y"]][200:].assign(y=table.y.where(table.id > 540))
    return {"source": table[["id", "dose", "grade", "y"]][:400], "learner": learner}


def arithmetic():
    """Tells whether this machine's BLAS and libm round as those that made a record did."""
    values = np.random.default_rng(22).random((300, 40))
    gram = values.T @ values
    results = gram, values @ values[0], np.linalg.eigh(gram)[1], np.linalg.solve(gram, values[0]), 2.0 ** values[0]
    return hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest()[:16]
