"""The contract of a statistic: a sum over rows that is declared, and that leaves through the gate alone."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import skew

from silofit_client.answers import ANSWERS
from silofit_client.answers.answer import FOOTPRINTS
from silofit_client.gate.policy import Policy
from silofit_common.design.bands import Bands
from silofit_common.design.outcome import NumericOutcome, OrderedLevel, TimeToEvent, YesOrNo
from silofit_common.design.plan import Plan, Recipe
from silofit_common.design.selection import ForBalance, ForCurves, ForTable, Selection
from silofit_common.design.terms import Number
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.tree import applied
from silofit_common.likelihoods.cox import Cox
from silofit_common.likelihoods.exchangeable import Exchangeable
from silofit_common.likelihoods.flexible import FlexibleHazard
from silofit_common.likelihoods.glm import LogGaussian
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.likelihoods.ordinal import ProportionalOdds
from silofit_common.likelihoods.over_time import FittedHazard
from silofit_common.likelihoods.residuals import Huber, Squared
from silofit_common.likelihoods.smooth_survival import SmoothSurvival
from silofit_common.statistics.description import Describing
from silofit_common.statistics.imputation import Models, as_sent
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.performance import Horizon
from silofit_common.statistics.request import REQUESTS, Fault, clear_fields
from silofit_common.wire.envelope import request_parts
from silofit_server.study.run import with_restarts
from support import outside
from support.wiring import Wiring

PLAN = Plan.unscaled(Selection(outcome=NumericOutcome(name="y"), features=("age",)), (Number(column="age"),), {})
AT = {"coefficients": np.array([1.0, 0.2])}
LOSS = AT | {"loss": Huber(delta=3.0)}
FAMILY = {"coefficients": np.array([1.0, 0.01]), "loss": LogGaussian()}
HUBER_FIT = {"parameters": AT["coefficients"], "likelihood": SumOfLosses(loss=LOSS["loss"])}
FAMILY_FIT = {"parameters": FAMILY["coefficients"], "likelihood": SumOfLosses(loss=FAMILY["loss"])}
RANDOM = AT | {"loss": Squared(), "mix": np.eye(2, 1)}
IMPUTING = PLAN.but(selection=PLAN.selection.but(imputes=True))
RECIPE = Recipe(base=IMPUTING, likelihood=as_sent(SumOfLosses(loss=Squared())))
DESCRIBED = PLAN.but(selection=PLAN.selection.but(made_for=ForTable(), outcome=None))
STATUS = applied("place", parse_condition("y > 15"))
TIMED = PLAN.but(
    selection=PLAN.selection.but(outcome=TimeToEvent(name="status", stop="age"), derived=(("status", STATUS),))
)
FOR_CURVES = TIMED.selection.but(made_for=ForCurves(grid=(40.0, 50.0, 60.0)), features=("ward",), categorical=("ward",))
CURVES = Plan.unscaled(FOR_CURVES, (), {"ward": ("north", "east", "west")})
GRADE = applied("+", parse_condition("y > 12"), parse_condition("y > 18"))
SMOOTH = SmoothSurvival(scale=50.0, power=1.0, hazard=(1.0,))
BY_WARD = PLAN.but(
    selection=PLAN.selection.but(features=("age", "ward"), categorical=("ward",)),
    levels={"ward": ("north", "south", "west")},
)
TREATED = PLAN.but(
    selection=PLAN.selection.but(
        outcome=YesOrNo(name="arm"), made_for=ForBalance(), derived=(("arm", parse_condition("y > 15")),)
    )
)
HAZARD = {"coefficients": np.array([-1.0, 0.01]), "loss": FlexibleHazard()}
UP_TO_60 = SMOOTH.but(scale=60.0, hazard=(0.2,), ends_at_scale=True)
BY_60 = Horizon(time=60.0, log_hazard=0.0, survival=UP_TO_60, uncensored=UP_TO_60)
ORDERED = PLAN.but(
    selection=PLAN.selection.but(outcome=OrderedLevel(name="grade"), derived=(("grade", applied("place", GRADE)),))
)
CORRELATED = PLAN.but(selection=PLAN.selection.but(cluster="dose", clusters_are_correlated=True))
STATISTICS = {
    "query.band_totals": {"plan": TIMED, "bands": Bands(made_for="rates", cuts=(55.0,))},
    "query.ends_before": {"plan": TIMED, "curve": UP_TO_60},
    "evaluate.risks": HAZARD | {"plan": TIMED, "horizon": BY_60},
    "evaluate.standardise_over_time": {
        "hazards": (FittedHazard(knots=(1.0, 9.0), values=np.array([-2.0, 0.0, 0.01])),) * 2,
        "at": 5.0,
        "exposure": "age",
        "levels": ("0", "1"),
    },
    "evaluate.ordinal_checks": {
        "plan": ORDERED,
        "likelihood": ProportionalOdds(levels=3),
        "parameters": np.array([0.5, 0.001, 1.0]),
    },
    "query.hessian": LOSS,
    "query.survival_totals": {"plan": TIMED, "curve": SMOOTH},
    "query.spread": {},
    "query.means": {"with_flow": True},
    "query.below": {"thresholds": np.array([[45.0, 55.0]])},
    "query.gram": {},
    "query.expand": FAMILY_FIT,
    "query.trials": LOSS | {"direction": np.ones(2), "steps": (0.0, 0.1)},
    "query.cubes": {},
    "evaluate.measure": LOSS | {"gradient": True, "curvature": True, "thresholds": (2.0,)},
    "evaluate.final": LOSS | {"edges": (-1.0, 1.0)},
    "evaluate.sandwich": HUBER_FIT,
    "query.first_guess": FAMILY | {"mean": 10.0},
    "evaluate.information": FAMILY_FIT,
    "evaluate.likelihood": FAMILY | {"mean": 10.0},
    "evaluate.densities": {"gap": np.array([1.0, 0.1]), "smallest": 0.1},
    "evaluate.ranks": FAMILY | {"thresholds": (4.0, 5.0)},
    "evaluate.rank_totals": FAMILY | {"thresholds": (4.0, 5.0), "functions": np.arange(12.0).reshape(2, 3, 2)},
    "evaluate.predicted": FAMILY,
    "evaluate.recalibrate": AT | {"loss": Squared(), "line": (0.0, 1.0)},
    "evaluate.standardise": AT | {"link": "identity", "exposure": "age", "levels": ("0", "1")},
    "evaluate.level_counts": {"plan": BY_WARD},
    "query.by_treatment": {"plan": TREATED},
    "evaluate.slopes": LOSS,
    "evaluate.gradient": LOSS,
}
# These are summed over the sites, but each site works its part out from all its rows at once.
OF_A_WHOLE_SITE = {
    "evaluate.cox_checks": {"plan": TIMED, "likelihood": Cox(), "parameters": np.zeros(2), "curve": SMOOTH},
    "query.expand_correlated": {
        "plan": CORRELATED,
        "likelihood": Exchangeable(loss=Squared(), correlation=0.2),
        "parameters": AT["coefficients"],
    },
    "evaluate.unseen_loss": FAMILY_FIT | {"held_out": True},
    "evaluate.held_out": LOSS | {"plan": PLAN.but(selection=PLAN.selection.but(test_fraction=0.3))},
    "query.follow_up": {"plan": TIMED},
    "query.grouped_passages": {"plan": CURVES},
    "query.log_rank": {"plan": CURVES},
    "query.curvature": {"batch_size": 0},
    "evaluate.own_fit": AT,
    "evaluate.varies": {},
    "query.profile": RANDOM | {"thetas": np.ones((1, 1))},
    "query.laplace": RANDOM | {"theta": np.ones(1)},
    "query.leave_one_site_out": HUBER_FIT
    | {"likelihood": SumOfLosses(loss=Squared()), "sites": ("b",), "points": np.ones((1, 2))},
    "query.tally": {"plan": DESCRIBED},
    "query.weighted_tally": {"plan": DESCRIBED},
    "query.tally_below": {"plan": DESCRIBED, "thresholds": np.full((1, 1, 1), 55.0)},
    "query.chained": {"plan": IMPUTING, "recipe": RECIPE, "draws": np.ones((1, 1, Models(IMPUTING, RECIPE).draw_size))},
    "evaluate.own_slopes": AT,
    "train.local": LOSS | {"round": 1, "epochs": 1, "batch_size": 8, "step": 1e-4},
}


def ask(table, route, policy=None):
    request = REQUESTS[route](**{"plan": PLAN} | (STATISTICS | OF_A_WHOLE_SITE)[route])
    gate = Wiring({"a": table}, policy or Policy.unrestricted()).gates["a"]
    return request, gate.answer(type(request), request_parts(request))


def test_every_statistic_has_an_example_and_every_clear_field_has_words():
    """Those with noise have their contract in test_privacy.py."""
    summing = {
        kind.route for kind in ANSWERS if kind.sums is not REQUESTS["query.hello"].sums and not issubclass(kind, Noisy)
    }
    assert summing == STATISTICS.keys() | OF_A_WHOLE_SITE.keys()
    assert all(says.text for kind in ANSWERS for says in clear_fields(kind.clear).values())


@pytest.mark.parametrize("route", STATISTICS)
def test_a_statistic_adds_up_over_rows(sites, route):
    table = sites["site0"].assign(y=lambda rows: rows.y > 15) if route == "evaluate.ranks" else sites["site0"]
    (request, whole), (_, first), (_, second) = (ask(each, route) for each in (table, table[:50], table[50:]))
    whole, first, second = (np.frombuffer(each["sums"][0]) for each in (whole, first, second))
    assert len(whole) == request.size and whole.any() and request.summed
    np.testing.assert_allclose(first + second, whole, rtol=1e-12)


@pytest.mark.parametrize("route", STATISTICS | OF_A_WHOLE_SITE)
@pytest.mark.parametrize(
    "rule", [{"min_rows": 121}, {"min_rows_per_term": 121}, {"deny_columns": ["age"]}, {"require_secure": True}]
)
def test_the_gate_holds_every_statistic_to_the_policy(sites, route, rule):
    request, parts = ask(sites["site0"], route, Policy(**rule))
    if isinstance(request, Describing) and "min_rows" in str(rule):  # a description has no terms, and suppresses
        figures = request.split(np.frombuffer(parts["sums"][0]))
        assert figures.get("moments", figures.get("counts")).any() == ("min_rows_per_term" in rule)
        return
    assert list(parts) == ["fault"] and Fault.unpack(parts["fault"]).text.startswith(*rule)


def test_a_statistic_from_outside_is_masked_and_logged(sites, tmp_path):
    wiring = Wiring(sites, Policy())
    wiring.gates["site0"].audit = tmp_path / "audit"
    session = wiring.session(strategy="exact", secure="on")
    skewness = with_restarts(session, outside.Skewness(session.job.analysis))
    assert skewness["dose"] == pytest.approx(skew(pd.concat(sites.values()).dose))
    assert not any("sums" in each.answered for each in wiring.log)
    entries = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    assert ["the sum of the cubes of each term"] in [each["masked"] for each in entries]
    assert b"query.cubes" in next(each for each in wiring.log if each.route == "query.declare").asked["request"][0]


def test_a_statistic_cannot_be_answered_without_a_footprint(sites, monkeypatch):
    monkeypatch.delitem(FOOTPRINTS, outside.Cubes)
    _, parts = ask(sites["site0"], "query.cubes")
    assert list(parts) == ["fault"] and Fault.unpack(parts["fault"]).kind == "refused"


@pytest.mark.parametrize("route", STATISTICS | OF_A_WHOLE_SITE)
def test_no_statistic_gives_a_planted_person_away(sites, route, layout):
    """With the guards off, the sums with and without her differ by just her. With them on, the second is refused."""
    table = sites["site0"].assign(visit=np.arange(120.0))
    table.loc[7, "age"] = 54.0
    fields = {"plan": PLAN} | (STATISTICS | OF_A_WHOLE_SITE)[route]
    plan = fields["plan"]
    without = plan.but(
        selection=plan.selection.but(where=parse_condition("visit != 7" + " & age > 50" * bool(plan.selection.where)))
    )
    answers = {}
    for policy in (Policy.unrestricted(), Policy()):
        wiring = layout.wiring({"a": table}) if policy.guards else Wiring({"a": table}, policy)
        gate = wiring.gates["a"]
        plans = [{"plan": each} for each in (plan, without)]
        if "recipe" in fields:
            plans = [each | {"recipe": RECIPE.but(base=each["plan"])} for each in plans]
        requests = (REQUESTS[route](**fields | each) for each in plans)
        answers[policy.guards] = [gate.answer(REQUESTS[route], request_parts(each)) for each in requests]
    assert all("sums" in each for each in (*answers[False], answers[True][0]))
    if route == "query.means":
        everybody, others = (np.frombuffer(each["sums"][0]) for each in answers[False])
        np.testing.assert_allclose(everybody[2:4] - others[2:4], table.loc[7, ["age", "y"]].to_numpy(float))
    if route == "evaluate.held_out":  # many other rows are held out then, and the site keeps their figures back
        first, second = (np.frombuffer(each["sums"][0])[-3:] for each in answers[True])
        assert first.all() and not second.any()
        return
    assert list(answers[True][1]) == ["fault"] and Fault.unpack(answers[True][1]["fault"]).text.startswith("ledger")
