"""One table of admissions, which tests store in the ways that hospitals do."""

import numpy as np
import pandas as pd

GRADES = ["Low", "Medium", "High"]


def admissions(rows=400, seed=0):
    random = np.random.default_rng(seed)
    age = random.integers(30, 90, rows)
    grade = random.integers(0, 3, rows)
    icd = random.choice(["0389", "389", "4280", "486"], rows)
    admitted = pd.Timestamp("2019-01-01") + pd.to_timedelta(random.integers(0, 1200, rows), "D")
    died = random.random(rows) < 1 / (1 + np.exp(3 - 0.04 * age - 0.3 * grade))
    return pd.DataFrame(
        {
            "age": age,
            "sex": random.choice(["Female", "Male"], rows),
            "grade": pd.Categorical.from_codes(grade, GRADES, ordered=True),
            "icd": icd,
            "admitted": admitted,
            "born": admitted - pd.to_timedelta((age * 365.25).round() + random.integers(0, 360, rows), "D"),
            "cost": (random.normal(60 + 0.5 * age + 4 * grade - 20 * (icd == "389"), 5)).round(2),
            "died": pd.Categorical.from_codes(1 * died, ["Survived", "Died"]),
        }
    )


def coded(table, **codes):
    """The table with numbers for the words of some columns, and the value labels that say what they stand for."""
    numbers = {name: table[name].astype(str).map(each).astype(float) for name, each in codes.items()}
    labels = {name: {code: word for word, code in each.items()} for name, each in codes.items()}
    return table.assign(**numbers), labels


def halves(table):
    return table[: len(table) // 2].reset_index(drop=True), table[len(table) // 2 :].reset_index(drop=True)
