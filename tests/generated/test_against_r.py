"""Drawn tables and studies give R's figures, or a refusal that is true of them. `make fuzz` draws many more."""

from contextlib import closing

import pytest

from generated.models import WITHOUT_A_MODEL, model_of, registered_models
from generated.oracle import Oracle, why_r_cannot_run
from generated.studies import draw_study
from generated.verdicts import AGREED, Verdict, against_r, outcome_of

pytestmark = pytest.mark.thorough
DRAWS = 50
LAST_SEED = 300
WITH_RARE_OPTIONS = (52, 54, 62, 66, 85, 91, 101)  # site effects beside a baseline, periods, ridge, GEE and each alone


@pytest.fixture(scope="module")
def oracle():
    if reason := why_r_cannot_run():
        pytest.skip(reason)
    with closing(Oracle()) as started:
        yield started


def answered_models(verdicts: list[Verdict]) -> set[str]:
    return {each.draw.model for each in verdicts if each.kind == AGREED}


def quick_verdicts(oracle: Oracle) -> list[Verdict]:
    """Judge the first seeds, and then further ones of any model that has only been refused."""
    verdicts = []
    for seed in range(LAST_SEED):
        if seed < DRAWS or seed in WITH_RARE_OPTIONS or model_of(seed) not in answered_models(verdicts):
            draw = draw_study(seed)
            verdicts.append(against_r(draw, outcome_of(draw), oracle))
    return verdicts


def test_every_registered_model_has_an_oracle(oracle):
    assert set(registered_models()) - set(oracle.models) == set(), "Add its fit to FITS in r/models.R"


def test_drawn_studies_of_every_model_agree_with_r(oracle):
    verdicts = quick_verdicts(oracle)
    failures = [str(each) for each in verdicts if each.is_failure]
    assert not failures, "\n\n".join(failures)
    assert answered_models(verdicts) == {*registered_models(), *WITHOUT_A_MODEL}
    agreed = {(each.draw.family, option) for each in verdicts if each.kind == AGREED for option in each.draw.options}
    assert {("cox", "l2"), ("flexible", "site_effects"), ("ordinal", "site_effects")} <= agreed
    assert {"correlation", "bands", "univariable"} <= {option for family, option in agreed if family != "rates"}
    assert sum(each.kind == AGREED for each in verdicts) > 0.6 * len(verdicts), "Most draws must be answered"
