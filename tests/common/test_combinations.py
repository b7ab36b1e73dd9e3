"""The table of what cannot be combined is whole: a model with an option is refused by it, or else runs."""

import numpy as np
import pytest

import silofit
from silofit_common.spec.combinations import CLASHES
from silofit_common.spec.job import make_job
from support.r import patients

MODELS = {
    "mse": ("cost", {}),
    "huber": ("cost", {"loss": "huber"}),
    "quantile": ("cost", {"loss": "quantile"}),
    "binomial": ("relapsed", {"family": "binomial"}),
    "gamma": ("cost", {"family": "gamma"}),
    "negative binomial": ("visits", {"family": "negative-binomial"}),
    "ordinal": ("grade", {"family": "ordinal"}),
    "cox": ("Surv(time, died)", {}),
    "flexible": ("Surv(time, died)", {"family": "flexible"}),
}
OPTIONS = [
    {"l1": 0.01},
    {"cv": 2},
    {"test_fraction": 0.2},
    {"site_effects": True},
    {"no_intercept": True},
    {"weights": "trials"},
    {"errors": "hc1"},
    {"errors": "hc3"},
    {"cluster": "site"},
    {"by_site": True},
    {"missing": "impute", "imputations": 2},
    {"exposure": "arm", "subgroups": "sex"},
    {"leave_site_out": True},
    {"leave_site_out": True, "l2": 0.01},
    {"strategy": "fedavg", "rounds": 2},
]


@pytest.mark.thorough
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
@pytest.mark.parametrize("model", MODELS)
def test_a_model_with_an_option_runs_or_is_refused_with_a_reason_from_the_table(model, options):
    outcome, job = MODELS[model]
    job = job | options | {"formula": f"{outcome} ~ arm + gappy"}
    try:
        make_job(**job)
    except silofit.InputError as error:
        assert any(str(error).endswith(f": {clash.reason}.") for clash in CLASHES)
    else:
        fitted = silofit.fit(patients()[:400], site_column="site", runtime="inline", **job)
        assert np.isfinite(list(fitted.coefficients.values())).all()


@pytest.mark.parametrize(
    ("job", "message", "cure"),
    [
        ({"l1": 1, "cv": 3, "errors": "hc1"}, "--l1 and --cv cannot go with --errors hc1: ", {"errors": None}),
        ({"family": "ordinal", "errors": "hc3"}, "--errors hc3 cannot go with --family ordinal: ", {"errors": "hc1"}),
        (
            {"formula": "Surv(t, y) ~ x", "site_effects": True},
            "--family cox cannot go with --site-effects: .*--family flexible",
            {"family": "flexible"},
        ),
        (
            {"formula": "Surv(t, y) ~ x", "exposure": "x"},
            "The means or risks of --exposure cannot go with --family cox: .*--family flexible and --at",
            {"family": "flexible", "at": 9},
        ),
        (
            {"leave_site_out": True, "cv": 3},
            "--leave-site-out cannot go with --cv: .*--l1",
            {"cv": None, "l1": 0.1},
        ),
    ],
)
def test_a_refusal_names_both_sides_and_its_cure_works(job, message, cure):
    job = {"formula": "y ~ x"} | job
    with pytest.raises(silofit.InputError, match=message):
        make_job(**job)
    assert not make_job(**job | cure).notes
