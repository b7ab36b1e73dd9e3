"""The mechanical leak test: nothing that the server opens depends on one planted person alone.

It runs over every registered statistic and model. Each story of a known leak also runs with its mend taken out, where
the detector must find her.
"""

from dataclasses import replace

import numpy as np
import pytest

from generated.models import family_of, options_that_choose, registered_models
from leaks.detector import HER, Story, patients, shows_her, sums_at
from seams.test_statistic import OF_A_WHOLE_SITE, PLAN, RECIPE, STATISTICS
from silofit_client.answers import ANSWERS, evaluation, exact
from silofit_client.gate.history import History
from silofit_client.gate.policy import Policy
from silofit_client.rows import blurring
from silofit_client.rules import leverage
from silofit_client.rules.size import IfSmall
from silofit_client.rules.suppression import Suppression
from silofit_client.uses import model as model_use
from silofit_client.uses.additions import HeldOutUse
from silofit_client.uses.bands import BandsUse
from silofit_client.uses.products import ProductsUse
from silofit_common.design.block import gram_with
from silofit_common.formula.expressions import parse_condition
from silofit_common.maths.triangles import upper
from silofit_common.statistics.fitting import FirstGuess
from silofit_common.statistics.request import REQUESTS
from support.layouts import Layout
from support.wiring import Wiring

pytestmark = pytest.mark.thorough

ROUTES = [route for route in STATISTICS | OF_A_WHOLE_SITE if REQUESTS[route] in ANSWERS]
WITHOUT_HER = {"where": f"number != {HER}"}
# These count the rows of the flow table, or mark a step size. They have no secret weights.
NOT_BLURRED = {"flow", "marks"}


@pytest.fixture
def plain(tmp_path, quick_reading):
    return Layout(tmp_path, is_streamed=False, copies=1)


def as_it_is(tables):
    return tables


def one_site():
    return {"north": patients(120, 0)}


def request_for(route, **changes):
    fields = {"plan": PLAN} | (STATISTICS | OF_A_WHOLE_SITE)[route]
    plan = fields["plan"].but(selection=fields["plan"].selection.but(**changes))
    return REQUESTS[route](
        **fields | {"plan": plan} | ({"recipe": RECIPE.but(base=plan)} if "recipe" in fields else {})
    )


@pytest.mark.parametrize("route", ROUTES)
def test_no_statistic_shows_her_beside_its_blurred_answer_without_her(sites, route, layout):
    tables = {"a": sites["site0"].assign(number=np.arange(120.0))}
    requests = request_for(route), request_for(route, where=parse_condition(WITHOUT_HER["where"]), draw="a draw")

    def opened(tables):
        site = layout.wiring(tables).sites["a"]
        return np.concatenate([sums_at(site, each, site.suppression) for each in requests])

    assert not shows_her(opened, tables)


@pytest.mark.parametrize("route", ROUTES)
def test_the_blur_reaches_every_sum_of_every_statistic(sites, route):
    """That includes those which the detector passes over: whole numbers, and sums that are not over single rows."""

    def sums(table, draw):
        site = Wiring({"a": table}, Policy()).sites["a"]
        request = request_for(route, draw=draw)
        return request.split(sums_at(site, request, site.suppression))

    table = sites["site0"]
    exact_sums, of_others = sums(table, ""), sums(sites["site1"][: len(table)], "")
    blurred = [sums(table, draw) for draw in "abcdefgh"]
    for name in exact_sums.keys() - NOT_BLURRED:
        tells_nothing = np.isclose(exact_sums[name], of_others[name], rtol=1e-9) | (exact_sums[name] == 0)
        moves = np.any([~np.isclose(each[name], exact_sums[name], rtol=1e-9) for each in blurred], axis=0)
        assert (moves | tells_nothing).all(), name


def with_a_rare_pair():
    """She alone has HIV and is on the east ward."""
    table = patients(120, 0)
    table["ward"] = np.where((table.hiv == "no") & (table.index % 3 == 0) | (table.index == HER), "east", "west")
    return {"north": table}


OUTCOMES = {
    "binomial": "died",
    "poisson": "visits",
    "negative-binomial": "visits",
    "ordinal": "pain",
    "multinomial": "pain",
    "cox": "Surv(days, died)",
    "flexible": "Surv(days, died)",
    "fine-gray": "Surv(days, cause)",
    "tweedie": "I(cost * died)",
}


@pytest.mark.parametrize("name", [name for name in registered_models() if name != "mae"])  # the guards refuse that
def test_no_model_shows_her_in_a_rare_pair_or_beside_a_fit_without_her(plain, name):
    analysis = options_that_choose(name) | {"formula": f"{OUTCOMES.get(family_of(name), 'cost')} ~ age + hiv + ward"}
    analysis |= {"baseline_df": 1} if family_of(name) == "flexible" else {}
    analysis |= {"event": "2"} if family_of(name) == "fine-gray" else {}
    story = Story(with_a_rare_pair(), [([analysis], as_it_is), ([analysis | WITHOUT_HER], as_it_is)])
    assert not story.shows_her(plain)
    assert [each.blurred for each in story.results] == [None, True]


TIMED = "Surv(days, died) ~ age + hiv + ward"
FLEXIBLE = {"formula": TIMED, "family": "flexible", "baseline_df": 1}
ADDITIONS = {
    "rates": [{"rates": "Surv(days, died) ~ hiv", "bands": [200]}],
    "periods": [{"formula": TIMED, "exposure": "hiv", "bands": [200]}],
    "each alone": [{"formula": "died ~ age + hiv + ward", "family": "binomial", "univariable": True}],
    "restricted means": [FLEXIBLE | {"exposure": "hiv", "at": 200}],
    "competing causes": [
        FLEXIBLE
        | {"formula": "Surv(days, cause) ~ age + hiv", "event": "1", "competing": "2", "exposure": "hiv", "at": 200}
    ],
    "risks at a time": [FLEXIBLE | {"name": "model"}, {"validate": "model", "at": 200}],
    "GEE": [{"formula": "cost ~ age + hiv + ward", "cluster": "family", "correlation": "exchangeable"}],
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_no_addition_to_a_model_shows_her_in_a_rare_pair_or_beside_its_answer_without_her(plain, name):
    tables = {"north": with_a_rare_pair()["north"].assign(family=lambda rows: rows.number % 60)}
    analyses = ADDITIONS[name]
    story = Story(tables, [(analyses, as_it_is), ([each | WITHOUT_HER for each in analyses], as_it_is)])
    assert not story.shows_her(plain)
    assert [each.blurred for each in story.results] == [None] * len(analyses) + [True] * len(analyses)


LINEAR = {"formula": "cost ~ age"}
LOGISTIC = {"formula": "died ~ age + hiv + ward", "family": "binomial"}


def without(names):
    return lambda tables: {name: table for name, table in tables.items() if name not in names}


def before_she_came(tables):
    return tables | {"north": tables["north"].drop(HER)}


def with_one_death_among_those_with_hiv():
    table = patients(120, 0)
    table.loc[table.hiv == "yes", "died"] = 0
    table.loc[HER, "died"] = 1
    return {"north": table}


def with_a_rare_triple():
    """She alone is a woman with HIV on the east ward. Every pair of levels is common."""
    table = patients(200, 0)
    table["ward"] = np.where((table.index % 3 == 0) | (table.index == HER), "east", "west")
    is_in_her_cell = (table.hiv == "yes") & (table.ward == "east")
    table["sex"] = np.where((table.index % 5 < 2) & ~is_in_her_cell | (table.index == HER), "woman", "man")
    return {"north": table}


def with_visits():
    """She has five, and everybody else one or two."""
    table = patients(90, 0)
    return {"north": table.loc[table.index.repeat(np.where(table.index == HER, 5, 1 + table.index % 2))]}


def with_many_sizes():
    """She alone has five visits, and the others have one, two or three."""
    table = patients(90, 0)
    table = table.loc[table.index.repeat(np.where(table.index == HER, 5, 1 + table.index % 3))]
    return {"north": table.assign(cost=table.cost * np.linspace(0.9, 1.1, 7)[np.arange(len(table)) % 7])}


def with_her_death_between_two_cuts():
    """The replays keep her the only one who leaves from day 190 to day 260."""
    table = patients(120, 0)
    table["days"] = table.days / 20 + np.where(table.index % 2, 20, 1000)
    table.loc[HER, ["days", "died"]] = 220, 1
    return {"north": table}


def with_a_gap():
    return {"north": patients(120, 0).assign(stay=lambda rows: rows.days.where(rows.index != HER))}


def beside_a_site_of_her_alone():
    return {"north": patients(8, 0)[HER:], "south": patients(60, 1), "west": patients(60, 2)}


def with_diabetes():
    table = patients(120, 0).assign(diabetes=lambda rows: 1 * (rows.hiv == "yes"))
    return {"north": table.assign(insulin=table.diabetes * (table.index != HER))}


def with_a_copy(tables):
    return {name: table.assign(bill=table.cost) for name, table in tables.items()}


def no_blur(patch):
    patch.setattr(blurring, "weights_near_one", lambda rows, seed: np.ones(len(rows.places)))


def no_history(patch):
    patch.setattr(History, "_bears_on_them", lambda *given: False)


def no_roughness(patch):
    patch.setattr(Suppression, "is_rare", lambda *given: False)


def no_cells_as_levels(patch):
    patch.setattr(ProductsUse, "_cells_of_an_interaction", lambda *given: ())


def exact_gradients(patch):
    patch.setattr(exact, "with_errors_of_a_step", lambda found, *given: found)


def no_rough_sandwich(patch):
    patch.setattr(evaluation, "roughened", lambda *given, **named: None)


def weights_from_the_outcome(patch):
    def first_guess(site, request):
        block = site.design(request.plan).whole
        sums = exact.first_guess(site, request).sums
        return exact.Answer(sums | {"hessian": upper(gram_with(block.z, request.loss.guess(block.y, request.mean)))})

    patch.setitem(ANSWERS, FirstGuess, first_guess)


def no_rule_on_slopes(patch):
    patch.setattr(model_use.ModelUse, "_events_behind_slopes", lambda *given: ())


def no_evening(patch):
    groups = model_use.ModelUse._clusters
    patch.setattr(
        model_use.ModelUse,
        "_clusters",
        lambda *given: (each for each in groups(*given) if each.if_small != IfSmall.EVEN),
    )


def no_rare_sizes(patch):
    patch.setattr(ProductsUse, "_sizes", lambda *given: ())


def no_bands(patch):
    patch.setattr(BandsUse, "vectors", lambda *given: ())


def no_held_out_use(patch):
    patch.setattr(HeldOutUse, "vectors", lambda *given: ())


def no_leverage(patch):
    patch.setattr(leverage, "MOST_LEVERAGE", 2.0)


def same(*analyses):
    return [(list(analyses), as_it_is)]


HELD_OUT = LINEAR | {"test_fraction": 0.3}
STORIES = {
    "a filter": (one_site, same(LINEAR) + same(LINEAR | WITHOUT_HER), no_blur),
    "a filter in the same study": (one_site, same(LINEAR, LINEAR | WITHOUT_HER), no_blur),
    "a filter, folded": (one_site, same(LINEAR | {"cv": 2}) + same(LINEAR | WITHOUT_HER | {"cv": 2}), no_blur),
    "a table with its gaps": (with_a_gap, same({"describe": ["age"]}, {"formula": "age ~ stay"}), no_blur),
    "a new export": (one_site, [([LINEAR], before_she_came), ([LINEAR], as_it_is)], no_history),
    "a copy of a column": (
        one_site,
        [([{"formula": "cost ~ 1"}], with_a_copy), ([{"formula": "bill ~ 1"} | WITHOUT_HER], with_a_copy)],
        no_history,
    ),
    "a site joins": (beside_a_site_of_her_alone, [([LINEAR], without({"north"})), ([LINEAR], as_it_is)], no_history),
    "a site leaves": (beside_a_site_of_her_alone, [([LINEAR], as_it_is), ([LINEAR], without({"north"}))], no_history),
    "held-out rows": (one_site, same(HELD_OUT) + same(HELD_OUT | WITHOUT_HER), no_held_out_use),
    "a rare pair": (with_a_rare_pair, same(LOGISTIC), no_roughness),
    "a rare pair, from the gradients": (with_a_rare_pair, same(LOGISTIC), exact_gradients),
    "a rare pair, with robust errors": (
        with_a_rare_pair,
        same({"formula": "cost ~ hiv + ward", "errors": "hc1"}),
        no_rough_sandwich,
    ),
    "a rare triple": (
        with_a_rare_triple,
        same(LOGISTIC | {"formula": "died ~ hiv * ward + sex + age"}),
        no_cells_as_levels,
    ),
    "one death in an arm": (
        with_one_death_among_those_with_hiv,
        same({"describe": ["age"], "by": "hiv"}, {"formula": "died ~ hiv + age", "family": "poisson"}),
        weights_from_the_outcome,
    ),
    "one death behind a slope": (
        with_one_death_among_those_with_hiv,
        same({"formula": "died ~ hiv * age", "family": "binomial"}),
        no_rule_on_slopes,
    ),
    "a diabetic without insulin": (with_diabetes, same({"formula": "cost ~ diabetes + insulin"}), no_leverage),
    "five visits under GEE": (
        with_many_sizes,
        same({"formula": "cost ~ age", "cluster": "number", "correlation": "exchangeable"}),
        no_rare_sizes,
    ),
    "two sets of bands": (
        with_her_death_between_two_cuts,
        [([{"rates": "Surv(days, died) ~ 1", "bands": [cut]}], as_it_is) for cut in (190, 260)],
        no_bands,
    ),
    "five visits": (with_visits, same({"formula": "cost ~ 1 + (1 | number)"}), no_evening),
}


def story_of(name):
    tables, steps, _ = STORIES[name]
    return Story(tables(), steps, person="number" if name.startswith("five visits") else None)


@pytest.mark.parametrize("name", STORIES)
def test_no_story_shows_her(name, layout):
    if name.startswith("five visits"):  # its table has its own rows for a person
        layout = replace(layout, copies=1)
    assert not story_of(name).shows_her(layout)


@pytest.mark.parametrize("name", STORIES)
def test_each_story_shows_her_once_its_mend_is_taken_out(name, plain, monkeypatch):
    STORIES[name][2](monkeypatch)
    assert story_of(name).shows_her(plain)
