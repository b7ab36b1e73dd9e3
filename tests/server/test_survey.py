import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import RobustScaler, StandardScaler

import silofit
from silofit_common.errors import InputError
from support import oracles
from support.tables import pooled, weights
from support.wiring import Wiring


def scaler_of(sites, **job):
    wiring = Wiring(sites)
    wiring.fit(rounds=1, **job)
    plan = wiring.store.checkpoint.survey.plan
    return plan.centre, plan.scale


def test_sites_far_apart_share_one_scaler():
    sites = {
        name: pd.DataFrame({"x": x, "y": np.multiply(x, 2)}) for name, x in (("a", [0, 1, 2]), ("b", [100, 110, 120]))
    }
    model = silofit.fit(sites, "y")
    assert model.coefficients["x"] == pytest.approx(2, abs=1e-6)
    assert model.intercept == pytest.approx(0, abs=1e-4)


def test_standard_and_robust_scalers_equal_scikit_learns(sites):
    numeric = pd.concat(sites.values())[["age", "dose"]]
    standard, robust = StandardScaler().fit(numeric), RobustScaler().fit(numeric)
    np.testing.assert_allclose(scaler_of(sites), [[*standard.mean_, 0, 0], [*standard.scale_, 1, 1]], rtol=1e-13)
    np.testing.assert_allclose(
        scaler_of(sites, scaling="robust"), [[*robust.center_, 0, 0], [*robust.scale_, 1, 1]], rtol=1e-6
    )
    assert not scaler_of(sites, no_intercept=True)[0].any()


def test_the_robust_scaler_falls_back_on_the_sd_where_the_quartiles_meet(sites):
    sites = {name: table.assign(dose=table.dose.where(table.age > 70, 1.0)) for name, table in sites.items()}
    assert scaler_of(sites, scaling="robust")[1][1] == pytest.approx(pd.concat(sites.values()).dose.std(ddof=0))


@pytest.mark.parametrize(("scaling", "low"), [("minmax", 0), ("minmax-symmetric", -1)])
def test_extremes_are_rounded_outward(sites, scaling, low):
    centre, scale = scaler_of(sites, scaling=scaling)
    z = (pd.concat(sites.values())[["age", "dose"]] - centre[:2]) / scale[:2]
    assert ((low < z.min()) & (z.min() < low + 0.15) & (z.max() < 1) & (z.max() > 0.8)).all()


def test_a_level_at_one_site_only_gives_the_pooled_answer(sites):
    sites["site2"].loc[:9, "ward"] = "south"
    terms, target = pooled(sites)
    np.testing.assert_allclose(
        weights(silofit.fit(sites, "y", strategy="exact"), terms), oracles.least_squares(terms, target)
    )


def test_numeric_levels_sort_as_numbers_and_the_reference_can_be_chosen():
    one = pd.DataFrame({"grade": [10.0, 2.0, 1.0] * 3, "y": range(9)})
    sites = [one, one.astype(int)]
    assert list(silofit.fit(sites, "y", categorical="grade", rounds=1).coefficients) == ["grade=2", "grade=10"]
    assert list(silofit.fit(sites, "y", categorical="grade", reference="grade=2.0", rounds=1).coefficients) == [
        "grade=1",
        "grade=10",
    ]


def test_a_constant_column_is_left_out_but_one_constant_within_sites_is_kept(sites):
    sites = {name: table.assign(same=0.1, altitude=n**2) for n, (name, table) in enumerate(sites.items())}
    model = silofit.fit(sites, "y", strategy="exact")
    left_out, doubt = model.notes
    assert left_out == "Column 'same' is left out: it is constant." and "'altitude' is constant within" in doubt
    assert model.standard_errors["altitude"] > 0


def test_an_id_column_is_refused_by_name_before_its_values_leave():
    table = pd.DataFrame({"patient": [f"record number {n}" for n in range(20_000)], "x": 1.0, "y": 2.0})
    wiring = Wiring({"a": table})
    with pytest.raises(InputError, match=r"'a': column 'patient' has too many different values.*--id-column"):
        wiring.fit()
    assert b"record number" not in wiring.received()
    assert wiring.routes() == {"query.propose", "query.hello", "query.declare", "query.finish"}


def test_the_row_and_value_of_a_bad_cell_are_shown_only_at_the_site(sites):
    sites["site1"] = sites["site1"].astype({"dose": object})
    sites["site1"].loc[6, "dose"] = "see notes"
    wiring = Wiring(sites)
    with pytest.raises(InputError, match="'site1': column 'dose' holds text") as caught:
        wiring.fit()
    assert "row 7, column 'dose': 'see notes'" in wiring.complaints[0]
    assert b"see notes" not in wiring.received() + str(caught.value).encode()


def test_a_first_row_that_passes_for_a_header_stays_at_the_site():
    wiring = Wiring({"a": pd.DataFrame({"Wagner": ["x"], "positive": ["x"]})})
    with pytest.raises(InputError, match="no column 'wage'"):
        wiring.fit(target="wage")
    assert b"Wagner" not in wiring.received()


def test_no_rows_anywhere_is_an_error_that_names_the_cause(sites):
    with pytest.raises(InputError, match=r"No rows are left anywhere.*dose 120.*--missing mean"):
        silofit.fit({name: table.assign(dose=np.nan) for name, table in sites.items()}, "y", features="age,dose")


def test_missing_codes_and_pooled_means_match_pandas(sites):
    sites["site0"].loc[:19, "dose"] = -9
    sites["site3"].loc[:9, "ward"] = None
    table = pd.concat(sites.values(), ignore_index=True).replace({"dose": {-9: np.nan}})
    terms = pd.get_dummies(table[["age", "dose", "ward"]], prefix_sep="=", drop_first=True, dtype=float)
    terms.loc[table.ward.isna(), ["ward=north", "ward=west"]] = np.nan
    terms = terms.fillna(terms.mean())
    model, oracle = (
        silofit.fit(sites, "y", strategy="exact", na={"dose": -9}, missing="mean"),
        LinearRegression().fit(terms, table.y),
    )
    np.testing.assert_allclose(model.predict(list(sites.values())), oracle.predict(terms), rtol=1e-10)
    dropping = silofit.fit(sites, "y", strategy="exact", na={"dose": -9})
    assert [(site.dropped, site.missing) for site in dropping.sites.values()][::3] == [
        (20, {"dose": 20}),
        (10, {"ward": 10}),
    ]


def test_limits_on_terms_and_levels_are_enforced_before_any_matrix():
    wide = pd.DataFrame({f"c{n}": [f"l{row % 190}" for row in range(400)] for n in range(11)}).assign(y=1.0)
    wiring = Wiring({"a": wide})
    with pytest.raises(InputError, match="2,079 terms, and the limit is 2,000"):
        wiring.fit()
    assert "query.means" not in wiring.routes()
    with pytest.raises(InputError, match="1,140 levels, and the limit is 1000"):
        Wiring({name: wide.assign(c0=wide.c0 + name) for name in "abcdef"}).fit(features="c0", categorical="c0")
