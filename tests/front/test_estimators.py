"""The scikit-learn estimators, and polars frames."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score
from sklearn.utils import estimator_checks

import silofit
from support.tables import ROOT, make_sites

ESTIMATORS = [silofit.FederatedRegressor, silofit.FederatedClassifier]


@pytest.fixture(scope="module")
def table():
    rows = pd.concat(make_sites(), names=["site"]).reset_index(level="site").reset_index(drop=True)
    random = np.random.default_rng(0)
    noisy = rows.y + random.normal(0, 4, len(rows))
    return rows.assign(
        weight=random.integers(0, 4, len(rows)) / 2,
        two=np.where(noisy > noisy.median(), "high", "low"),
        three=np.array(["a", "NA", "A"])[np.digitize(noisy, noisy.quantile([0.3, 0.7]))],  # silofit would merge these
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_only_the_documented_checks_of_scikit_learn_fail(estimator):
    documented = re.findall(r"^\| `(check_\w+)` \|", (ROOT / "docs" / "python.md").read_text(), re.MULTILINE)
    results = estimator_checks.check_estimator(estimator(), on_fail=None)
    assert [each["check_name"] for each in results if each["status"] == "failed"] == documented
    assert sum(each["status"] == "passed" for each in results) > 50
    for name in documented:  # each passes with the options that the docs give
        getattr(estimator_checks, name)(estimator.__name__, estimator(l2=0.1, scaling="none"))


def test_sample_weights_give_weighted_least_squares(table):
    x, weights = table[["age", "dose"]], table.weight * (table.site != "site0")
    ours = silofit.FederatedRegressor().fit(x, table.y, table.site, sample_weight=weights)
    oracle = LinearRegression().fit(x, table.y, weights)
    np.testing.assert_allclose([ours.intercept_, *ours.coef_], [oracle.intercept_, *oracle.coef_])
    assert list(ours.model_.sites) == ["site1", "site2", "site3"]


@pytest.mark.parametrize("options", [{"formula": "y ~ ."}, {"where": "age > 0"}])
def test_sample_weights_are_no_feature_of_a_frame(table, options):
    x = table[["age", "ward"]]
    ours = silofit.FederatedRegressor(**options).fit(x, table.y, sites=table.site, sample_weight=table.weight)
    np.testing.assert_allclose(ours.predict(x), smf.wls("y ~ age + ward", table, weights=table.weight).fit().predict(x))


@pytest.mark.parametrize("outcome", ["two", "three"])
def test_the_classifier_is_scikit_learns_logistic_regression(table, outcome):
    x, y = table[["age", "dose"]], table[outcome]
    ours = silofit.FederatedClassifier().fit(x, y, sites=table.site, sample_weight=table.weight)
    oracle = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(x, y, table.weight)
    assert ours.classes_.tolist() == oracle.classes_.tolist()
    assert ours.coef_.shape == oracle.coef_.shape
    np.testing.assert_allclose(ours.predict_proba(x), oracle.predict_proba(x), atol=1e-8)
    assert ours.predict(x).tolist() == oracle.predict(x).tolist()


@pytest.mark.parametrize("options", [{"l2": 1e-9}, {"strategy": "fedavg", "batch_size": 0, "rounds": 60}])
def test_several_classes_take_weights_with_a_penalty_and_by_rounds(table, options):
    x = table[["age", "dose"]]
    ours = silofit.FederatedClassifier(**options).fit(x, table.three, sample_weight=table.weight)
    oracle = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(x, table.three, table.weight)
    np.testing.assert_allclose(ours.predict_proba(x), oracle.predict_proba(x), atol=1e-3)


def test_the_classifier_takes_a_formula_with_an_offset_and_gaps(table):
    rows = table.assign(two=table.two.where(table.index > 5), high=1 * (table.two == "high"))
    ours = silofit.FederatedClassifier(formula="two ~ log(age) + ward + offset(dose / 10)").fit(rows, sites=rows.site)
    oracle = smf.glm(
        "I(1 - high) ~ np.log(age) + ward", rows[6:], offset=rows.dose[6:] / 10, family=sm.families.Binomial()
    )
    np.testing.assert_allclose(ours.predict_proba(rows[6:])[:, 1], oracle.fit().fittedvalues, rtol=1e-7)
    unseen = rows[:2].assign(ward=["east", "nowhere"])
    with pytest.warns(UserWarning, match="never saw"):
        assert np.isnan(ours.predict_proba(unseen)).tolist() == [[False, False], [True, True]]
    with pytest.warns(UserWarning, match="never saw"), pytest.raises(silofit.InputError, match="1 row cannot be"):
        ours.predict(unseen)


@pytest.mark.parametrize("left_out", ["A", "NA"])
def test_a_class_without_weight_gets_no_chance(table, left_out):
    x, kept = table[["age", "dose"]], table.three != left_out
    ours = silofit.FederatedClassifier().fit(x, table.three, sample_weight=1.0 * kept)
    oracle = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(x[kept], table.three[kept])
    wanted = np.insert(oracle.predict_proba(x), ours.classes_.tolist().index(left_out), 0.0, axis=1)
    np.testing.assert_allclose(ours.predict_proba(x), wanted, atol=1e-8)


def test_separated_classes_get_a_penalty_and_a_warning_unless_l2_is_set(table):
    x, y = table[["age"]], table.age > 55
    with pytest.warns(ConvergenceWarning, match="l2=0.01"):
        ours = silofit.FederatedClassifier().fit(x, y)
    scaled = (x - x.mean()) / x.std(ddof=0)
    oracle = LogisticRegression(C=1 / (2 * 0.01 * len(x)), solver="newton-cholesky", tol=1e-12).fit(scaled, y)
    np.testing.assert_allclose(ours.predict_proba(x), oracle.predict_proba(scaled), atol=1e-8)
    with pytest.raises(silofit.InputError, match="Complete separation"):
        silofit.FederatedClassifier(l2=0).fit(x, y)


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"formula": "two ~ age", "weights": "weight"}, 1.0, "Give one of them"),
        ({"formula": "two ~ age"}, -1.0, "negative weight"),
        ({"formula": "I(y > 3) ~ age"}, None, "plain column"),
        ({"formula": "three ~ age", "where": 'three != "a"'}, None, "holds the classes"),
        ({"formula": "absent ~ age"}, None, "classes are missing"),
    ],
)
def test_what_has_no_one_meaning_is_refused(table, options, weights, message):
    with pytest.raises(ValueError, match=message):
        silofit.FederatedClassifier(**options).fit(table, sample_weight=weights)


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["west", "north", "east"])])
def test_fit_and_predict_take_polars_frames(table, kind):
    frame = pl.from_pandas(table).with_columns(pl.col("ward").cast(kind)).sort("y")
    wanted = smf.ols("y ~ age + ward", table).fit().predict(table.sort_values("y"))
    for data, column in ((frame, "site"), (frame.lazy(), None), (frame.partition_by("site"), None)):
        model = silofit.fit(data, formula="y ~ age + ward", site_column=column)
        assert model.reference_levels == {"ward": "west" if kind == pl.Enum else "east"}
        np.testing.assert_allclose(model.predict(frame), wanted)


def test_the_estimators_take_polars_frames(table):
    frame = pl.from_pandas(table).with_columns(pl.col("ward", "three").cast(pl.Categorical))
    x = frame.select("age", "dose")
    plain = silofit.FederatedRegressor().fit(x, frame["y"], sites=frame["site"], sample_weight=frame["weight"])
    oracle = LinearRegression().fit(table[["age", "dose"]], table.y, table.weight)
    assert plain.score(x, frame["y"]) == pytest.approx(oracle.score(table[["age", "dose"]], table.y))
    x = frame.select("age", "ward")
    logged = silofit.FederatedRegressor(formula="log(dose) ~ age + ward").fit(x, frame["dose"], sites=frame["site"])
    fitted = smf.ols("np.log(dose) ~ age + ward", table).fit().fittedvalues
    assert logged.score(x, frame["dose"]) == pytest.approx(r2_score(np.log(table.dose), fitted))
    classifier = silofit.FederatedClassifier(formula="three ~ age + ward").fit(x, frame["three"], sites=frame["site"])
    oracle = smf.mnlogit("code ~ age + ward", table.assign(code=table.three.astype("category").cat.codes)).fit(disp=0)
    np.testing.assert_allclose(classifier.predict_proba(x), oracle.predict(), atol=1e-7)
    assert classifier.score(x, frame["three"]) == np.mean(
        classifier.classes_[oracle.predict().argmax(1)] == table.three
    )


WITHOUT_PANDAS = """
import sys

class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, NoPandas())
import silofit

columns = {"x": [1, 2, 3, 4, 5, 6], "y": [0, 1, 0, 1, 1, 0]}
silofit.fit({"a": columns}, formula="y ~ x").predict(columns)
silofit.FederatedRegressor().fit([[x] for x in columns["x"]], columns["y"])
print("polars" in sys.modules)
import polars

frame = polars.DataFrame(columns)
print(silofit.FederatedClassifier(formula="y ~ x").fit(frame).predict_proba(frame).shape)
"""


@pytest.mark.thorough
def test_polars_is_not_imported_and_pandas_is_not_needed():
    done = subprocess.run([sys.executable, "-c", WITHOUT_PANDAS], capture_output=True, text=True, timeout=120)
    assert done.stdout == "False\n(6, 2)\n", done.stderr
