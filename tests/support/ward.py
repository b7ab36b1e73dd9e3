"""One small clean table, its fit, and ways to save it."""

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf

import silofit


def clean(seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": random.integers(30, 80, 60),
            "bmi": random.uniform(18, 32, 60).round(1),
            "ward": np.repeat(["east", "north", "west"], 20),
        }
    )
    signal = 20 + 0.5 * table.age + 2 * table.bmi + 4 * (table.ward == "west")
    return table.assign(cost=(signal + random.normal(0, 2, 60)).round(2))


def gaps(marker=np.nan):
    return clean().assign(
        bmi=lambda table: table.bmi.astype(object).where(table.index % 10 != 3, marker).infer_objects()
    )


def fit(data, **options):
    return silofit.fit(data, "cost", **{"strategy": "exact"} | options)


def assert_fits_as(model, table):
    oracle = smf.ols("cost ~ age + bmi + ward", table).fit()
    wanted = {name.replace("[T.", "=").rstrip("]"): value for name, value in oracle.params.items()}
    assert {"Intercept": model.intercept} | model.coefficients == pytest.approx(wanted, rel=1e-9)
    assert model.metrics.rows == oracle.nobs


def workbook(table):
    book = openpyxl.Workbook()
    for row in [list(table.columns), *table.astype(object).where(table.notna(), None).to_numpy().tolist()]:
        book.active.append(row)
    return book


def save(table, path, **options):
    """As the program that owns the file's ending would."""
    writers = {".sav": pyreadstat.write_sav, ".dta": pyreadstat.write_dta, ".xpt": pyreadstat.write_xport}
    if path.suffix in writers:
        writers[path.suffix](table, path, **options)
    elif path.suffix == ".xlsx":
        workbook(table).save(path)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False, **{"sep": "\t" if path.suffix == ".tsv" else ","} | options)
    return path
