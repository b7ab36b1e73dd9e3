"""The known leaks that the mechanical test cannot judge: they rest on chance, on counts, or on the screening itself."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from client.test_blur import hospitals, run
from leaks.detector import HER
from silofit_client.gate.policy import Policy
from silofit_client.rules.suppression import Suppression
from silofit_common.errors import InputError
from silofit_common.maths.triangles import symmetric
from silofit_common.results.flow import flow_table
from silofit_common.statistics.evaluation import Densities, Sandwich
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.imputation import Chained
from silofit_common.statistics.screening import Doubts, NameDoubts, SumMatrices
from silofit_server.federation import federation
from support.wiring import Wiring


@pytest.fixture
def opened(monkeypatch):
    """Each part of each request, with the masked total that the server opened for it."""
    found = []
    real = federation.sum_under_masks

    def watched(courier, request, *more):
        total, faults = real(courier, request, *more)
        found.extend((part, total) for part in request.parts if total)
        return total, faults

    monkeypatch.setattr(federation, "sum_under_masks", watched)
    return found


def in_data_units(plan, matrix):
    back = np.linalg.inv(plan.to_data_units())
    return back.T @ matrix[: plan.width, : plan.width] @ back


@pytest.mark.parametrize("is_mended", [False, True])
def test_two_imputations_that_differ_in_one_draw(opened, monkeypatch, is_mended):
    tables = hospitals(150, 120, 100)
    for table in tables.values():
        table.loc[[3, 50], "hiv"] = None
    if not is_mended:
        monkeypatch.setattr(Suppression, "is_in_force", False)
    run(Wiring(tables, Policy()), {"formula": "cost ~ age + hiv", "missing": "impute"})
    grams = [(each.plan, total) for each, total in opened if isinstance(each, Gram) and each.plan.imputed]
    lines = [in_data_units(plan, symmetric(total["gram"][0]))[2] for plan, total in grams]
    ages = pd.concat(tables.values()).query("hiv.isna()").age.to_numpy()
    assert any(np.isclose(abs(a[1] - b[1]), ages, rtol=1e-6).any() for a, b in combinations(lines, 2)) != is_mended


@pytest.mark.parametrize("is_mended", [False, True])
def test_the_sandwich_of_an_arm_with_one_death_is_not_her_row(opened, monkeypatch, layout, is_mended):
    tables = hospitals(150, 120, 100)
    for table in tables.values():
        table.loc[table.hiv == "yes", "died"] = 0
    tables["a"].loc[HER, ["died", "age"]] = 1, 40.0
    if not is_mended:
        monkeypatch.setattr(Suppression, "is_rare", lambda *given: False)
    [model] = run(layout.wiring(tables), {"formula": "died ~ hiv + age", "family": "binomial", "errors": "hc1"})
    plan, total = next((each.plan, total) for each, total in opened if isinstance(each, Sandwich))
    _, weight, by_age = in_data_units(plan, symmetric(total["sandwich"]))[1]
    assert (abs(by_age / weight - 40) > 15) == is_mended
    assert bool(model.approximate_errors) == is_mended


@pytest.mark.parametrize("errors", ["classical", "hc1"])
@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_with_a_rare_pair_the_coefficients_are_exact_and_the_errors_are_marked(layout, family, errors):
    tables = hospitals(150, 120, 100)
    for table in tables.values():
        table.loc[(table.hiv == "yes") & (table.number != HER), "ward"] = "west"
    tables["a"].loc[HER, "ward"] = "east"
    formula = {"gaussian": "cost", "binomial": "died", "poisson": "visits"}[family] + " ~ age + hiv + ward"
    [model] = run(layout.wiring(tables), {"formula": formula, "family": family, "errors": errors})
    rows = pd.concat([*tables.values()] * layout.copies, ignore_index=True)
    glm = smf.glm(formula, rows, family=getattr(sm.families, family.title())())
    oracle = glm.fit(tol=1e-13, cov_type="HC1" if errors == "hc1" else "nonrobust")
    np.testing.assert_allclose(list(model.coefficients.values()), oracle.params.iloc[[3, 1, 2]], rtol=1e-6)
    is_exact = (family, errors) == ("gaussian", "classical")
    found = [model.standard_errors[name] for name in model.coefficients]
    np.testing.assert_allclose(found, oracle.bse.iloc[[3, 1, 2]], rtol=1e-6 if is_exact else 0.03)
    assert bool(model.approximate_errors) != is_exact


def test_a_pair_that_is_rare_at_each_site_and_common_in_all_keeps_exact_errors():
    tables = hospitals(*[24] * 6)
    [model] = run(Wiring(tables, Policy()), {"formula": "died ~ hiv + ward", "family": "binomial"})
    assert max(len(table.query("hiv == 'yes' and ward == 'east'")) for table in tables.values()) == 2
    oracle = smf.glm("died ~ hiv + ward", pd.concat(tables.values()), family=sm.families.Binomial()).fit(tol=1e-13)
    assert model.standard_errors["hiv=yes"] == pytest.approx(oracle.bse.iloc[1], rel=1e-6)


def test_the_screening_of_a_site_of_one_patient_holds_neither_her_levels_nor_her_row(opened):
    wiring = Wiring(hospitals(150, 120, 100, 1, 100, 100), Policy())
    run(wiring, {"formula": "cost ~ age + bmi + hiv + ward"})
    listed = [Doubts.unpack(each.answered["clear"]).doubts for each in wiring.log if each.route == NameDoubts.route]
    assert [[each.need for each in own] for own in listed[-6:]] == [[], [], [], [10], [], []]  # only that it is small
    first, second = [each for each in opened if isinstance(each[0], SumMatrices) and not each[0].exact][-2:]
    white = second[0].rough[0]
    # A site that distorted its own matrix would leave a multiple of her row times itself between these two.
    np.testing.assert_allclose(white.T @ symmetric(first[1]["0"]) @ white, symmetric(second[1]["0"]), atol=1e-3)


@pytest.mark.parametrize("job", [{"describe": ["age"]}, {"formula": "cost ~ age"}], ids=str)
def test_a_result_does_not_show_whether_a_filter_keeps_one_person_at_a_site(job):
    shown = []
    for status in ("yes", "no"):
        tables = hospitals(150, 120, 100, 1)
        tables["d"]["hiv"] = status
        [result] = run(Wiring(tables, Policy()), job | {"where": 'hiv == "yes"'})
        assert result.rows == 92 + (status == "yes")
        shown.append([{name: (each.rows, each.hides_rows) for name, each in result.sites.items()}, result.notes])
        if "formula" in job:
            shown[-1].append(flow_table(result).lines[:-1])
    assert shown[0] == shown[1]
    assert shown[0][0] == {"a": (37, None), "b": (30, None), "c": (0, True), "d": (0, True)}


def test_a_table_of_one_person_does_not_say_where_she_is():
    [table] = run(Wiring(hospitals(150, 120, 100), Policy()), {"describe": ["age"], "where": f"number == {HER}"})
    assert [each.rows for each in table.sites.values()] == [0, 0, 0]
    assert table.rows == 0


@pytest.mark.parametrize("pharmacy", ["insulin", "drug", "units"])
def test_two_parties_columns_that_set_one_person_apart(pharmacy):
    table = hospitals(300)["a"].assign(id=lambda rows: rows.index, diabetes=lambda rows: 1 * (rows.hiv == "yes"))
    table["insulin"] = table.diabetes * (table.id != HER)
    table["drug"] = np.where(table.insulin, np.where(table.ward == "east", "pen", "pump"), "none")
    table["units"] = table.days * ((table.diabetes == 0) | (table.id == HER))
    parties = {"hospital": table[["id", "diabetes", "cost"]], "pharmacy": table[["id", "bmi", pharmacy]]}
    job = {"target": "cost", "mode": "vertical", "id_column": "id"}
    if pharmacy == "insulin":
        model = Wiring(parties).fit(features="diabetes,insulin", **job)
        assert model.intercept + model.coefficients["diabetes"] == pytest.approx(table.cost[HER], rel=1e-5)
    with pytest.raises(InputError, match=f"'diabetes' at 'hospital' and '{pharmacy}' at 'pharmacy' together"):
        Wiring(parties, Policy()).fit(**job)
    assert Wiring(parties, Policy()).fit(features="diabetes,bmi", **job).overlap == 300


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("patient_no", lambda rows: np.where(rows.index < 4, 0, rows.index)),
        ("Subject ID", lambda rows: [f"S{each // 2}" for each in rows.index]),
        ("kennung", lambda rows: [f"K-{each // 2:05}" for each in rows.index]),
        ("akte", lambda rows: 4_000_000 + rows.index // 2),
    ],
)
def test_a_repeated_identifier_stops_the_site_until_its_policy_says_who_is_who(layout, column, values):
    table = hospitals(200)["a"].drop(columns="number")
    table[["age", "hiv"]] = table[["age", "hiv"]].iloc[table.index // 2].set_axis(table.index)
    tables = {"a": table.assign(**{column: values})}
    if layout.copies > 1:  # its policy names the person already
        assert layout.wiring(tables).fit(target="cost", features="age").rows == 200 * layout.copies
        return
    wiring = layout.wiring(tables)
    with pytest.raises(InputError, match=f'add person = "{column}", or one_row_each = true'):
        wiring.fit(target="cost", features="age")
    assert not any("clear" in each.answered for each in wiring.log if each.route != "query.propose")
    for cure in (Policy(person=column), Policy(one_row_each=True)):
        assert layout.wiring(tables, cure).fit(target="cost", features="age").rows == 200


def test_one_patient_with_many_visits_stops_her_site():
    with pytest.raises(InputError, match='add person = "patient_no"'):
        Wiring({"a": hospitals(20)["a"].assign(patient_no=7)}, Policy()).fit(target="cost", features="age")


def with_a_rare_pair():
    tables = hospitals(150, 120, 100)
    for table in tables.values():
        table.loc[table.hiv == "yes", "ward"] = "east"
        table["smoker"] = np.where(table.index % 9 == 0, None, np.where(table.index % 5 < 2, "yes", "no"))
    tables["a"].loc[HER, "ward"] = "west"
    return tables


def entry_of_the_pair(plan, triangle):
    names = ["1", *(term.name for term in plan.terms)]
    return in_data_units(plan, symmetric(triangle))[names.index("hiv=yes"), names.index("ward=west")]


def test_the_sums_of_an_imputation_weigh_a_rare_pair_each_in_its_own_way(opened):
    """With the same weight in all, her chances of the classes would add up to it, and each would give her age."""
    analysis = {"formula": "cost ~ hiv + ward + age + smoker", "missing": "impute", "imputations": 2}
    run(Wiring(with_a_rare_pair(), Policy()), analysis)
    request, total = next((each, total) for each, total in reversed(opened) if isinstance(each, Chained))
    weight = entry_of_the_pair(request.recipe.base, total["gram"][0])
    chances = sum(entry_of_the_pair(request.recipe.base, each) for each in total["class_grams"][0])
    assert 1e-4 < abs(chances / weight - 1) < 0.5


def test_the_two_sums_of_a_quantiles_errors_do_not_give_each_others_factors_away(opened):
    tables = with_a_rare_pair()
    run(Wiring(tables, Policy()), {"formula": "cost ~ hiv + ward + age", "loss": "quantile", "quantile": 0.5})
    request, total = next((each, total) for each, total in opened if isinstance(each, Densities))
    factor = np.sqrt(entry_of_the_pair(request.plan, total["spread"]))
    found = factor / entry_of_the_pair(request.plan, total["information"])
    her_gap = request.plan.to_data_units() @ request.gap @ [1, 1, 1, tables["a"].age[HER]]
    assert 1e-4 < abs(found / her_gap - 1) < 0.5


def test_a_site_whose_rows_hide_anothers_has_no_figures_of_its_own():
    tables = hospitals(150, 120, 100, 100)
    for table, count in zip(tables.values(), (1, 31, 60, 80), strict=True):
        table["icu"] = 1 * (table.index < count)
    [table] = run(Wiring(tables, Policy()), {"describe": ["age"], "by": "site", "where": "icu == 1"})
    assert "b" not in {line.group for line in table.lines}
    analysis = {"formula": "died ~ age", "family": "binomial", "leave_site_out": True, "where": "icu == 1"}
    [model] = run(Wiring(tables, Policy()), analysis)
    assert {"a", "b"} <= set(model.performance.kept_back)


def test_ordinary_columns_with_repeats_do_not_stop_a_site():
    table = hospitals(400)["a"]
    codes = np.random.default_rng(0).integers(10, 50, (2, 400))
    table = table.assign(
        id=table.index, surgeon_id=table.index % 30, PT=table.index % 40, income=20_000 + 500 * codes[0]
    )
    table = table.assign(icd=[f"I{each}.9" for each in codes[1]], age=table.age.round())
    table = table.assign(chapter=table.icd.str[:2], born=2020 - table.age, is_old=table.age > 65)
    assert Wiring({"a": table}, Policy()).fit(target="cost", features="age").rows == 400


def test_one_small_cell_at_one_site_costs_only_the_figures_that_would_show_it():
    tables = hospitals(200, 150, 40)
    for name, table in tables.items():
        table["stage"] = np.where(table.index < (2 if name == "c" else 30), "IV", np.where(table.index % 2, "I", "II"))
    analyses = [
        {"describe": ["age", "stage", "hiv"], "by": "site"},
        {"formula": "cost ~ age + stage", "by_site": True},
        {"formula": "cost ~ age + hiv", "by_site": True, "leave_site_out": True},
    ]
    wiring = Wiring(tables, Policy())
    for _ in range(2):
        table, with_stage, without = run(wiring, *analyses)
        found = {line[:4]: line.value for line in table.lines}
        for name, rows in tables.items():
            assert found[name, "age", "", "mean"] == pytest.approx(rows.age.mean())
            assert found[name, "hiv", "yes", "n"] == (rows.hiv == "yes").sum()
            assert found[name, "stage", "IV", "n"] is None
        assert not any(each.sites for each in with_stage.heterogeneity.values())
        assert set(without.heterogeneity["age"].sites) == set(tables)
        assert not without.performance.kept_back
