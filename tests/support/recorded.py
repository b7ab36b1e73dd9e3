"""Small tables for horizontal, vertical and transfer runs."""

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


def parties():
    table = pd.concat(wards().values(), ignore_index=True).rename_axis("id").reset_index()
    return {"bank": table[["id", "age", "y"]][40:], "shop": table[["id", "dose", "ward"]][:-30][::-1]}


def pupils():
    table = pd.concat(wards().values(), ignore_index=True).rename_axis("id").reset_index()
    learner = table[["id", "age", "ward", "y"]][200:].assign(y=table.y.where(table.id > 540))
    return {"source": table[["id", "dose", "grade", "y"]][:400], "learner": learner}
