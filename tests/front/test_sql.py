"""An exported query gives what `predict` gives, in SQLite and in PostgreSQL."""

import itertools
import json
import sqlite3
from contextlib import closing

import adbc_driver_postgresql.dbapi
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import ndtr

import silofit
from silofit.predict.columns import columns_of
from silofit.predict.sql.arithmetic import Arithmetic, Value
from silofit.predict.sql.spelling import SPACES
from silofit.predict.sql.steps import Steps
from silofit.predict.sql.trees import operation
from silofit_client.tables.table import VALUE_LABELS
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.values import numbers_of
from silofit_common.results.model import ModelFile
from support.postgres import postgresql

pytestmark = pytest.mark.filterwarnings("ignore:the data frame", "ignore::RuntimeWarning")


class SQLite:
    def __init__(self, connection):
        self.connection = connection

    def load(self, name, frame):
        frame.to_sql(name, self.connection, if_exists="replace", index=False)

    def run(self, statement):
        return self.connection.execute(statement).fetchall()


class PostgreSQL:
    def __init__(self, connection):
        self.connection = connection

    def load(self, name, frame):
        with self.connection.cursor() as cursor:
            cursor.adbc_ingest(name, frame.reset_index(drop=True), mode="replace")

    def run(self, statement):
        with self.connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall() if cursor.description else []


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.thorough)])
def database(request):
    if request.param == "sqlite":
        with closing(sqlite3.connect(":memory:")) as connection:
            yield SQLite(connection)
        return
    with postgresql("secret") as uri, adbc_driver_postgresql.dbapi.connect(uri, autocommit=True) as connection:
        yield PostgreSQL(connection)


def patients(rows=400, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": random.integers(20, 90, rows),
            "beds": random.integers(1, 9, rows),
            "dose": random.gamma(3, 1.5, rows),
            "years": random.uniform(0.5, 3, rows),
            "ward": random.choice(["East", "north wing", "Süd"], rows),
            "grade": random.choice([1, 2, 3], rows),
            "smoker": random.random(rows) < 0.4,
            "site": random.choice(["a", "b", "c"], rows),
        }
    )
    signal = (table.age - 55) / 40 + 0.3 * np.log(table.dose) + 0.4 * (table.ward == "East") + 0.3 * (table.site == "a")
    latent = signal + random.logistic(size=rows)
    return table.assign(
        y=signal + random.normal(size=rows),
        died=1 * (latent > 0.5),
        stage=np.digitize(latent, [-0.3, 1.2]),
        visits=random.poisson(np.exp(signal) * table.years),
        cost=random.gamma(5, 1 / (5 * (3 - signal))),
        time=random.exponential(np.exp(-signal)),
    )


def awkward_patients():
    """New rows, with gaps, other spellings, unseen levels and values outside a function's domain."""
    table = patients(120, seed=1)
    table.loc[:9, "dose"] = [0, -1, np.nan, 1e-320, 1e-200, 1e6, 1000, 8, 0.1 + 0.2, -999]
    table.loc[10:21, "ward"] = [
        " east ", "NORTH  \t WING", "north\u00a0wing", "SÜD", "su\u0308d", "ſüd", '"East"',
        "west", None, "", "N/A", "sud",
    ]  # fmt: skip
    table.loc[22:24, "grade"] = [4, 0, 9]
    table.loc[25:27, "years"] = [0, np.nan, -1]
    table.loc[28:32, "age"] = [0, 40, 60, 100_000, -100_000]
    table.loc[33:34, "beds"] = 0
    return table


def scored(database, model, table, name="rows", site=None):
    database.load(name, table)
    return [row[-1] for row in database.run(model.to_sql(name, site))]


def assert_as_predict(database, model, table, name="rows", site=None):
    wanted = model.predict(table, site)
    found = scored(database, model, table, name, site)
    assert not pd.isna(wanted).all()
    assert [each is None for each in found] == pd.isna(wanted).tolist()
    if wanted.dtype == object:
        assert found == wanted.tolist()
    else:
        np.testing.assert_allclose(np.array(found, float), wanted, rtol=1e-11, atol=1e-12)


JOBS = {
    "plain": {"formula": "y ~ age + dose + ward + smoker + grade", "categorical": "grade"},
    "intercept": {"formula": "y ~ 1"},
    "curves": {"formula": "y ~ ns(age, 3) * ward + bs(dose, 5) + poly(years, 3) + scale(beds)"},
    "integers": {"formula": "y ~ I(age / beds) + I(age^3) + I(beds * age - grade) + I((age > 50) / (beds > 0))"},
    "functions": {"formula": "y ~ log(dose) + sqrt(years) + log1p(age) + I(years^dose) + exp(-dose)"},
    "infinities": {"formula": "y ~ pmax(log(dose), -2) + pmin(age / beds, 30) + ifelse(years > 0, log(years), 0)"},
    "whole logs": {"formula": "y ~ floor(log10(dose)) + floor(log2(dose)) + abs(age - 50)"},
    "comparisons": {
        "formula": 'y ~ I(ward == "east" | dose > 4) + I(grade %in% c(1, 9)) + I(ward != "süd" & smoker == TRUE)'
    },
    "categories": {
        "formula": "y ~ cut(age, c(0, 40, 60, 95)) + cut(dose, c(0, 4, 1000), right = FALSE, include.lowest = TRUE)"
        ' + factor(grade, levels = 1:3, labels = c("low", "low", "high")) + factor(floor(years))'
        ' + factor(beds > 4) + ifelse(smoker, "smokes", ward)'
    },
    "cleaning": {
        "formula": "y ~ dose + ward + factor(grade)",
        "na": ["dose=-999", "grade=9"],
        "recode": ["ward:west=East", "ward:süd=north wing", "ward:sud=", "grade:4=1", "grade:1=2", "grade:2=1"],
    },
    "means": {
        "formula": "y ~ log(dose) * ward + ns(years, 2) + factor(grade)",
        "missing": "mean",
        "na": ["dose=-999", "grade=9"],
    },
    "empty cell": {"formula": "y ~ ward * factor(grade)", "where": 'ward != "Süd" | grade != 3'},
    "logit": {"formula": "died ~ age + log(dose) + ward", "family": "binomial"},
    "probit": {"formula": "died ~ age + dose", "family": "binomial", "link": "probit"},
    "offset": {"formula": "visits ~ age + dose + offset(log(years))", "family": "poisson", "missing": "mean"},
    "inverse": {"formula": "cost ~ age + ward", "family": "gamma"},
    "cox": {"formula": "Surv(time, died) ~ age + ward"},
    "flexible": {"formula": "Surv(time, died) ~ age + ward", "family": "flexible"},
    "ordinal": {"formula": "stage ~ age + log(dose) + ward", "family": "ordinal"},
    "multinomial": {"formula": "stage ~ age + log(dose) + ward", "family": "multinomial"},
}


@pytest.mark.parametrize("job", JOBS)
def test_a_query_gives_what_predict_gives(database, job):
    assert_as_predict(database, silofit.fit(patients(), **JOBS[job]), awkward_patients())


@pytest.mark.parametrize("site", [None, "B"])
@pytest.mark.parametrize("job", [{"formula": "y ~ age", "site_effects": True}, {"formula": "y ~ age + (1 | site)"}])
def test_a_query_may_be_for_one_site(database, job, site):
    assert_as_predict(database, silofit.fit(patients(), site_column="site", **job), patients(20, 1), site=site)


def test_the_command_prints_a_query_with_statsmodels_predictions(database, cli, tmp_path):
    table, new = patients(), patients(50, 1)
    silofit.fit(table, formula="visits ~ age * ward + log(dose)", family="poisson").save(tmp_path / "model.json")
    oracle = smf.glm("visits ~ age * ward + np.log(dose)", table, family=sm.families.Poisson()).fit(tol=1e-13)
    database.load("new", new)
    schema = "main" if isinstance(database, SQLite) else "public"
    status, query, _ = cli("export", tmp_path / "model.json", "--sql", "new", "--schema", schema)
    assert status == 0
    rows = database.run(query)
    assert [row[0] for row in rows] == new.age.tolist()
    assert len(rows[0]) == new.shape[1] + 1
    np.testing.assert_allclose([row[-1] for row in rows], oracle.predict(new), rtol=1e-7)


def test_a_table_of_text_is_read_as_its_file_is(database):
    table = patients(12, 1).astype(str)
    table["dose"] = [" 2.5 ", "+3", ".5", "4.", "1." + "3" * 90, "2E-2", "NA", "", "?", "#DIV/0!", "'-1", '"7"']
    table["grade"] = ["1", "01", "1.0", "2e0", " 3", "null", "7", "2", "2", "2", "1", "3"]
    model = silofit.fit(patients(), formula="y ~ dose + factor(grade) + smoker", missing="mean")
    assert_as_predict(database, model, table)


def test_a_cell_that_predict_refuses_gives_null_and_no_mean(database):
    cells = ["n.d.", "1-2", "1.2.3", "--1", "e5", "1e", "1e999", "1e-999", ".", "-", "Inf", "1e31", "12%", "2"]
    table = pd.DataFrame({"dose": cells})
    for formula in ("y ~ dose", "y ~ I(dose > 3)"):
        model = silofit.fit(patients(), formula=formula, missing="mean")
        with pytest.raises(silofit.InputError):
            model.predict(table)
        assert scored(database, model, table) == [*[None] * 13, pytest.approx(model.predict(table[-1:])[0])]
    model = silofit.fit(patients(), formula="y ~ I(beds == 2)")
    assert scored(database, model, pd.DataFrame({"beds": ["n.d."]})) == [None]


@pytest.mark.parametrize(
    ("levels", "others", "job"),
    [
        (["Aa", "aa", "AA"], ["aA", " aa "], {"keep_case": "kind"}),
        (["0389", "389", "V10"], ["00389", "389.0", "v10"], {"codes": "kind"}),
        (["1-2", "3+", "10", "none"], ["10.0", "NONE", "1-3"], {"categorical": "kind"}),
        (["Straße", "İzmir", "Việt", "Ωμέγας"], ["STRASSE", "izmir", "VIÊ\u0323T", "ΩΜΈΓΑΣ", "Viet"], {}),
        (["EU", "NA", "AS"], ["na", "n/a"], {"read": {"not_missing": "NA"}, "missing": "mean"}),
    ],
)
def test_levels_match_as_in_predict(database, levels, others, job):
    model = silofit.fit(patients().assign(kind=np.resize(levels, 400)), formula="y ~ kind", **job)
    assert len(model.levels["kind"]) == len(levels)
    assert_as_predict(database, model, pd.DataFrame({"kind": levels + others}))


def test_codes_that_are_stored_as_doubles_have_no_decimals(database):
    model = silofit.fit(patients().assign(kind=np.resize(["1", "1.0", "2.5"], 400)), formula="y ~ kind", codes="kind")
    assert_as_predict(database, model, pd.DataFrame({"kind": [1.0, 2.5, 3.0]}))
    assert_as_predict(database, model, pd.DataFrame({"kind": ["1", "1.0", "2.5"]}))


def test_value_labels_and_their_codes_mean_the_same(database):
    labels = {VALUE_LABELS: json.dumps([[1, "low"], [2, "middle"], [3, "high"]])}  # as an SPSS file is read
    schema = pa.schema([pa.field("y", pa.float64()), pa.field("grade", pa.int64(), metadata=labels)])
    table = pa.table(patients()[["y", "grade"]].to_dict("list"), schema)
    for formula in ("y ~ grade", 'y ~ I(grade == "high") + I(grade == 1)'):
        model = silofit.fit(table, formula=formula)
        assert_as_predict(database, model, pd.DataFrame({"grade": [1, 2, 3, 4, np.nan]}))
        assert_as_predict(database, model, pd.DataFrame({"grade": ["LOW", "middle", "high", "other"]}))


def test_users_text_stays_text(database):
    levels = ["it's", 'a "b" c', "back\\", "\\'; DROP TABLE kept; --", "/* 5% $$ ? value_1"]
    names = {"age": 'a"; DROP TABLE kept; --\\', "ward": "w'\\", "dose": "value_1", "years": "step1"}
    table = patients().assign(ward=np.resize(levels, 400))[[*names, "y"]].rename(columns=names)
    model = silofit.fit(table, "y", strategy="exact")
    database.load("kept", table[:3])
    for name in ('t"; DROP TABLE kept; --\\', "step1", "scored", "a.b 'c'"):
        assert_as_predict(database, model, table[:10], name)
    if isinstance(database, PostgreSQL):
        database.run("SET standard_conforming_strings = off")
        assert_as_predict(database, model, table[:10])
        database.run("RESET standard_conforming_strings")
    assert database.run("SELECT count(*) FROM kept") == [(3,)]


def test_the_query_knows_every_space_that_python_knows():
    assert sorted(SPACES) == [each for each in map(chr, range(0x110000)) if each.isspace()]


def test_a_column_that_the_table_lacks_is_an_error(database):
    with pytest.raises(Exception, match="ward"):
        scored(database, silofit.fit(patients(), formula="y ~ ward"), patients(5).drop(columns="ward"))


def test_a_model_with_many_terms_stays_within_the_databases_limits(database):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(2400, 40))).add_prefix("x").assign(code=np.arange(2400) % 300)
    model = silofit.fit(table.assign(code="c" + table.code.astype(str)), "x0", strategy="exact")
    assert_as_predict(database, model, table[:5].assign(code="C299"))


class Pairs:
    """Each pair of some numbers at the edges of what a double holds."""

    edges = [np.nan, 0, *(sign * each for sign in (1, -1) for each in (1e-310, 1e-200, 0.5, 1, 3, 1000, 1e308, np.inf))]
    table = pd.DataFrame(itertools.product(edges, edges), columns=["a", "b"])

    def __len__(self):
        return len(self.table)

    def numbers(self, column):
        return self.table[column].to_numpy()


def worked_out(database, table, write):
    steps = Steps()
    database.load("numbers", table)
    query = f"SELECT {steps.subquery(write(Arithmetic(steps)).sql)} FROM numbers"
    found = [each for (each,) in database.run(query)]
    assert all(each == each for each in found)  # NULL, and never NaN
    return np.array(found, float)


@pytest.mark.parametrize(
    "expression",
    [
        *(f"a {mark} b" for mark in ("+", "-", "*", "/", "^", "<", "==", "&", "|")),
        *(f"{name}(a)" for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "floor", "!")),
        *("pmin(a, b)", "ifelse(a, b, NA)", "a^2", "a^0.5", "2^a", "a / 0", "0 * a", "1 / -a"),
    ],
)
def test_arithmetic_gives_numpys_values_and_never_ends_a_query(database, expression):
    tree = parse_condition(f"({expression}) > 0").args[0]

    def write(maths, tree=tree):
        if tree.op == "column":
            return Value(tree.text)
        return operation(maths, tree, [write(maths, each) for each in tree.args])

    found = worked_out(database, Pairs.table, write)
    np.testing.assert_allclose(found, numbers_of(tree, Pairs()), rtol=1e-13, atol=1e-322)


def test_the_probit_link_has_scipys_values_far_into_the_tails(database):
    eta = np.array([*np.linspace(-37, 9, 500), 0, 1e-300, -38, -1e30, 1e30])
    found = worked_out(database, pd.DataFrame({"a": eta}), lambda maths: maths.normal_cdf(Value("a")))
    np.testing.assert_allclose(found, ndtr(eta), rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [("y ~ year(seen)", "year(seen) works with dates"), ("y ~ I(left - seen)", "column 'left' holds dates")],
)
def test_dates_are_refused_by_name(cli, tmp_path, formula, reason):
    table = patients()
    seen = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.age * 9, "D")
    table = table.assign(seen=seen, left=seen + pd.to_timedelta(table.beds, "D"))
    silofit.fit(table, formula=formula).save(tmp_path / "model.json")
    status, query, said = cli("export", tmp_path / "model.json", "--sql", "rows")
    assert (status, query) == (2, "")
    assert reason in said


def test_a_kind_of_model_that_predicts_in_its_own_way_is_refused():
    class Capped(ModelFile):
        pass

    columns_of.register(Capped, lambda model, design, asked: {"prediction": np.zeros(len(design))})
    model = Capped.model_construct(**dict(silofit.fit(patients(), formula="y ~ age").file) | {"kind": "capped"})
    with pytest.raises(silofit.InputError, match="the kind 'capped'"):
        silofit.Model(model).to_sql("rows")


@pytest.mark.parametrize(("name", "reason"), [("", "cannot be empty"), ("a\0b", "SQL cannot hold")])
def test_a_name_that_sql_cannot_hold_is_refused(name, reason):
    with pytest.raises(silofit.InputError, match=reason):
        silofit.fit(patients(), formula="y ~ age").to_sql(name)
