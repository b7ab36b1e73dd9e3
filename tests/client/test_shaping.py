"""Formulas, filters, weights and families enforce their guards under the standard policy."""

import json

import numpy as np
import pytest

import silofit
from silofit_client.gate.policy import Policy
from silofit_common.design.outcome import NumericOutcome
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Number
from silofit_common.formula.tree import Expr
from silofit_common.likelihoods.glm import Poisson
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.likelihoods.residuals import Quantile
from silofit_common.statistics.fitting import Expand
from silofit_common.statistics.request import Fault
from silofit_common.statistics.survey import Declaration
from silofit_common.statistics.training import Measure
from silofit_common.wire.envelope import request_parts
from support.clinic import clinics, fit_clinics, pooled_clinics
from support.wiring import Wiring


def changed(**cells):
    """The clinics, with these values in the first rows of site a."""
    table = pooled_clinics().copy()
    for name, values in cells.items():
        table.loc[table.index[table.site == "a"][: len(values)], name] = values
    return table


@pytest.mark.parametrize(
    ("table", "job", "words"),
    [
        (changed(), {"where": "age > 85"}, "min_rows"),
        (changed(age=[97.0]), {"formula": "cost ~ I(age + 1e-3 * bmi * (age == 97))"}, "sets too few people apart"),
        (changed(age=[97.0]), {"formula": "cost ~ pmin(age, 96)"}, "sets too few people apart"),
        (changed(age=[97.0]), {"formula": "cost ~ exp(age / 2)"}, "stands out in 'exp"),
        (changed(age=[97.0]), {"formula": "cost ~ cut(age, c(0, 96, 99))"}, "rare level"),
        (changed(age=[97.0]), {"formula": "cost ~ bs(age, knots=96, degree=1)"}, "leverage"),
        (changed(age=[97.0]), {"formula": "cost ~ abs(age - 96)"}, "sets too few people apart"),
        (changed(w=[2.0]).eval("w = 1 + (w == 2) * (site == 'a')"), {"weights": "w"}, "all but a few"),
        (changed(age=[97.0]).eval("w = 1 * (age == 97)"), {"formula": "cost ~ offset(w) + age"}, "all but a few"),
        (changed(sex=["x"]), {"cluster": "sex"}, "too few people"),
        (
            changed(age=[97.0] * 2).eval("w = (index + 1) * (age < 97)"),
            {"cluster": "w"},
            "too few rows share a cluster",
        ),
        (changed(w=[1e4]), {"weights": "w"}, "leverage"),
        (changed(ward=["west"], plan=["full"]), {"formula": "cost ~ ward * plan"}, "a cell with too few"),
    ],
)
def test_the_site_refuses_and_names_the_rule(table, job, words):
    with pytest.raises(silofit.InputError, match=words) as refused:
        fit_clinics(table=table, **{"formula": "cost ~ age"} | job)
    assert "97" not in str(refused.value).replace("== 97", "")


def test_many_small_clusters_are_allowed():
    pairs = pooled_clinics().assign(pair=lambda rows: rows.groupby("site").cumcount() // 2)
    assert fit_clinics("cost ~ age", pairs, cluster="pair").standard_errors


def test_asking_for_a_name_does_not_show_where_that_person_is():
    table = pooled_clinics().assign(name=lambda rows: [f"n{row}" for row in rows.index])
    wiring, where = Wiring(clinics(table), Policy()), 'name %in% c("n0", "nobody") | age > 0'
    model = wiring.fit(target=None, formula="cost ~ age", where=where, strategy="exact")
    declared = (Declaration.unpack(each.answered["clear"]) for each in wiring.log if each.route == "query.declare")
    assert {each.unmatched_codes for each in declared} == {('name == "n0"', 'name == "nobody"')}
    assert "or too few for the sites to say" in " ".join(model.notes)


@pytest.mark.parametrize(
    "job",
    [
        {"formula": "cost ~ log(bmi)"},
        {"where": "bmi > 20"},
        {"weights": "bmi"},
        {"cluster": "bmi"},
        {"formula": "cost ~ offset(bmi)"},
    ],
)
def test_a_denied_column_is_denied_wherever_it_stands(job):
    with pytest.raises(silofit.InputError, match="deny_columns"):
        fit_clinics(policy=Policy(deny_columns=["BMI"]), **{"formula": "cost ~ age"} | job)


@pytest.mark.parametrize(
    ("kind", "loss", "slope", "rule"),
    [
        (Expand, Poisson(), 3.0, "leverage"),
        (Measure, Poisson(), 3.0, "leverage"),
        (Expand, Poisson(), 0.3, "min_rows"),
        (Measure, Quantile(bandwidth=1e-4), 0.0, "bandwidth"),
    ],
)
def test_a_server_cannot_shape_the_weights_around_one_row(kind, loss, slope, rule):
    plan = Plan.unscaled(
        Selection(outcome=NumericOutcome(name="visits"), features=("age",)), (Number(column="age"),), {}
    )
    at = np.array([0.5 - 80 * slope, slope])
    if kind is Measure:
        request = Measure(plan=plan, coefficients=at, loss=loss, gradient=True)
    else:
        request = Expand(plan=plan, parameters=at, likelihood=SumOfLosses(loss=loss))
    parts = Wiring(clinics(), Policy()).gates["a"].answer(kind, request_parts(request))
    assert list(parts) == ["fault"] and Fault.unpack(parts["fault"]).text.startswith(rule)


def test_a_site_gets_a_tree_and_logs_what_it_means(tmp_path):
    wiring = Wiring(clinics(), Policy())
    wiring.gates["a"].audit = tmp_path / "audit"
    wiring.fit(target=None, formula="cost ~ log(age)", where="bmi>22", strategy="exact")
    entries = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    last = next(each for each in entries if each["request"] == "query.gram")
    assert last["columns"] == ["cost", "age", "bmi"] and last["selection"]["where"] == "(bmi > 22)"
    with pytest.raises(ValueError, match="no operation"):
        Expr(op="__import__", text="os")
