"""An approval compares every field of a selection, less a named list."""

import pytest

from silofit_client.gate.approval import NOT_COMPARED, ApprovedAnalysis
from silofit_common.design.outcome import PositiveTimeToEvent, TimeToEvent
from silofit_common.design.selection import (
    OFFSET,
    Cleaning,
    ForBalance,
    ForCurves,
    ForJoin,
    ForTable,
    Public,
    Selection,
)
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.tree import column_named

APPROVED = Selection(
    outcome=TimeToEvent(name="died", stop="days"), features=("age", "ward", "sex"), categorical=("ward", "sex")
)
OLD = parse_condition("age > 90")
CHANGES = {
    "made_for": [ForCurves(), ForBalance(), ForTable(), ForJoin(id_column="mrn")],
    "outcome": [
        None,
        PositiveTimeToEvent(name="died", stop="days"),
        TimeToEvent(name="hiv", stop="days"),
        TimeToEvent(name="died", stop="days", start="entry"),
        TimeToEvent(name="died", stop="days", strata=("sex",)),
    ],
    "features": [("age", "ward", "sex", "hiv"), ("ward", "sex")],
    "categorical": [("ward",), ("age", "ward", "sex")],
    "derived": [(("age", OLD),), ((OFFSET, column_named("bmi")),), (("unused", OLD),)],
    "crossed": [(("ward", "sex"),)],
    "row_weights": ["bmi"],
    "cluster": ["surgeon"],
    "clusters_have_effects": [True],
    "clusters_are_correlated": [True],
    "cleaning": [Cleaning(na=("age=97",)), Cleaning(recode=("ward:icu=east",)), Cleaning(keep_case=("ward",))],
    "where": [OLD],
    "needed": [(("bmi", column_named("bmi")),)],
    "missing": ["mean"],
    "imputes": [True],
    "test_fraction": [0.1],
    "seed": [1],
    "public": [Public()],
}


def approving(selection):
    return ApprovedAnalysis(
        "",
        selection,
        (),
        any_subset=False,
        cost=0.0,
        curved=frozenset(),
        unsure=frozenset(),
        is_masked=True,
        may_skip_sites=False,
    )


def test_every_field_has_a_change_here_or_is_on_the_list():
    assert {*CHANGES, "types", "draw", "evens_clusters"} == set(Selection.model_fields)
    assert NOT_COMPARED == ("types", "codes", "draw", "evens_clusters")


@pytest.mark.parametrize(("field", "value"), [(field, each) for field, own in CHANGES.items() for each in own], ids=str)
def test_a_changed_field_is_not_approved(field, value):
    assert not approving(APPROVED).covers(APPROVED.but(**{field: value}))


def test_a_field_that_is_added_later_is_compared():
    class Later(Selection):
        top: int = 0

    approved = approving(Later(features=("age",)))
    assert approved.covers(Later(features=("age",)))
    assert not approved.covers(Later(features=("age",), top=1))


def test_another_spelling_and_what_the_sites_settle_are_approved():
    respelled = APPROVED.but(features=("SEX", "Age", "ward"), categorical=("SEX", "ward"))
    assert approving(APPROVED).covers(respelled.but(types=(("age", "number"),), cleaning=Cleaning(codes=("ward",))))
    curves = APPROVED.but(made_for=ForCurves())
    assert approving(curves).covers(curves.but(made_for=ForCurves(grid=(1.0, 2.0))))


def test_a_party_may_be_matched_but_not_by_another_id_or_another_rule():
    party = APPROVED.but(made_for=ForJoin(id_column="mrn"))
    assert approving(party).covers(party.with_join(matched=True).but(outcome=None, features=("age",), categorical=()))
    assert not approving(party).covers(party.with_join(id_column="nhs"))
    assert not approving(party).covers(party.with_join(match_ids="loose"))
