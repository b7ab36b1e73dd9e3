"""A description equals pandas on the pooled rows, and gives no small cell away."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import silofit
from silofit_client.gate.policy import Policy
from silofit_common.maths.suppression import hidden_cells
from silofit_server.report.table_one import description_table
from support.clinic import clinics, pooled_clinics
from support.tables import write_sites
from support.wiring import Wiring


def described(table, policy=None, policies=None, **job):
    result = Wiring(clinics(table), policy or Policy(), policies or {}).fit(target=None, secure="on", **job)
    return {line[:4]: line.value for line in result.lines}


@pytest.mark.parametrize("by", [None, "sex", "site"])
def test_every_figure_is_that_of_the_pooled_rows(by):
    table = pooled_clinics().assign(
        bmi=lambda rows: rows.bmi.where(rows.index % 9 > 0), ward=lambda rows: rows.ward.where(rows.index % 7 > 0)
    )
    found = described(table, Policy.unrestricted(), describe=["bmi", "ward", "educ"], by=by, where="age > 35")
    table = table[table.age > 35]
    for group, rows in [("all", table), *(table.groupby(by) if by else ())]:
        for name in ("bmi", "educ"):
            wanted = [*rows[name].describe().drop(["min", "max"]), rows[name].isna().sum()]
            ours = [found[group, name, "", each] for each in ("n", "mean", "sd", "q1", "median", "q3", "missing")]
            assert ours == pytest.approx(wanted, rel=1e-7)
        assert found[group, "ward", "west", "n"] == (rows.ward == "west").sum()
        assert found[group, "ward", "west", "percent"] == pytest.approx(100 * (rows.ward.dropna() == "west").mean())
    if by == "sex":
        bmi, shares = table.groupby("sex").bmi, pd.crosstab(table.sex, table.ward, normalize="index").to_numpy()[:, 1:]
        assert found["all", "bmi", "", "smd"] == pytest.approx(abs(bmi.mean().diff().iloc[1]) / bmi.var().mean() ** 0.5)
        gap, spread = shares[0] - shares[1], sum(np.diag(p) - np.outer(p, p) for p in shares) / 2
        assert found["all", "ward", "", "smd"] == pytest.approx((gap @ np.linalg.solve(spread, gap)) ** 0.5)


@pytest.mark.parametrize("policy", [Policy(), Policy.unrestricted()], ids=["at the site", "pooled"])
def test_a_small_cell_is_suppressed_with_enough_others(policy):
    table = pooled_clinics().copy()
    table.loc[(table.ward == "west") & (table.sex == "f"), "ward"] = "east"
    table.loc[table.index[table.sex == "f"][0], "ward"] = "west"
    found = described(table, policy, describe=["ward", "age"], by="sex")
    hidden = {
        (group, level) for (group, _, level, statistic), value in found.items() if statistic == "n" and value is None
    }
    assert hidden == {(group, level) for group in "fm" for level in ("west", "east" if policy.guards else "north")}
    assert found["all", "ward", "west", "n"] == (table.ward == "west").sum() and found["f", "age", "", "mean"]


def test_a_rare_level_keeps_its_name_and_a_huge_value_its_size_at_the_site():
    table = pooled_clinics().copy()
    table.loc[0, ["ward", "cost"]] = "oncology", 1e6
    wiring = Wiring(clinics(table), Policy())
    with pytest.raises(silofit.InputError, match="stands out in 'cost'"):
        wiring.fit(target=None, describe=["ward", "cost"])
    result = wiring.fit(target=None, describe=["ward", "cost"], secure="off")
    assert b"oncology" not in wiring.received()
    assert {line.value for line in result.lines if line.variable == "cost"} == {None}


@pytest.mark.parametrize(
    ("policies", "column", "noted"),
    [({}, "age", False), ({"b": Policy()}, "age", True), ({"b": Policy()}, "sex", False)],
)
def test_the_table_says_when_a_sites_policy_moves_the_quartiles(policies, column, noted):
    result = Wiring(clinics(None), Policy.unrestricted(), policies).fit(target=None, describe=[column])
    assert ("Quartiles are approximate" in description_table("", result).footnote) == noted


def test_a_site_that_keeps_its_figures_back_is_named_and_passed_over():
    found = described(None, policies={"b": Policy(share_summaries=False)}, describe=["age"], by="site")
    assert {key[0] for key in found} == {"all", "a", "c", "d"} and found["all", "age", "", "n"] == 800


def test_no_suppressed_small_cell_follows_from_the_others_and_the_margins():
    random = np.random.default_rng(0)
    for _ in range(150):
        inner = random.choice([0, 1, 2, 3, 9, 30], random.integers(2, 5, 2), p=[0.1, 0.1, 0.1, 0.1, 0.3, 0.3])
        rows, columns = (np.vstack([np.eye(size), np.ones(size)]) for size in inner.shape)
        table, sums = rows @ inner @ columns.T, np.kron(rows, columns)
        shown = ~hidden_cells(table, 3).ravel()
        for cell in np.flatnonzero((table > 0) & (table < 3)):
            low, high = (linprog(side * sums[cell], A_eq=sums[shown], b_eq=table.ravel()[shown]) for side in (1, -1))
            assert high.status == 3 or -high.fun - low.fun >= 1 - 1e-9


def test_two_descriptions_hide_the_same_cells_of_the_margin_that_they_share():
    table = pooled_clinics().assign(
        grade=lambda rows: np.where(rows.index == 0, "z", np.where((rows.sex == "f") ^ (rows.age > 62), "a", "b"))
    )
    hidden = [
        {
            key[2]
            for key, value in described(table, describe=["grade"], by=by).items()
            if key[:2] == ("all", "grade") and value is None and key[2]
        }
        for by in (None, "sex", "ward")
    ]
    assert len(hidden[0]) == 2 and all(each >= hidden[0] for each in hidden)


def test_the_ledger_knows_each_described_columns_rows():
    table = pooled_clinics().assign(bmi=lambda rows: rows.bmi.where(rows.index != 0))
    wiring = Wiring(clinics(table), Policy(disclosure="refuse"))
    for _ in range(2):
        assert wiring.fit(target=None, describe=["age", "bmi"], by="sex").lines
    assert wiring.fit(target=None, formula="cost ~ age", strategy="exact").coefficients
    assert wiring.fit(target=None, formula="years ~ age + bmi", strategy="exact").blurred


def test_the_command_describes_every_column_that_it_can(cli, tmp_path):
    files = write_sites(tmp_path, clinics(pooled_clinics().assign(id=lambda rows: "p" + rows.index.astype(str))))
    status, shown, said = cli("describe", *files, "--by", "sex", "--out", tmp_path / "out", "--runtime", "inline")
    assert status == 0 and "age, mean (SD)" in shown and "sex = f" in shown and "'id' is left out" in said
    lines = pd.read_csv(tmp_path / "out" / "description.csv").query("group == 'all' and variable == 'age'")
    assert lines.set_index("statistic").value["mean"] == pytest.approx(pooled_clinics().age.mean())


def test_under_the_guards_the_quartiles_of_ages_in_years_are_exact():
    table = pooled_clinics().assign(age=lambda rows: rows.age.round())
    found = described(table, Policy(), describe=["age"])
    assert [found["all", "age", "", each] for each in ("q1", "median", "q3")] == table.age.quantile(
        [0.25, 0.5, 0.75]
    ).tolist()
