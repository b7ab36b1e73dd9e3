"""The example papers run under the default policy, and give the figures of R on the pooled rows."""

import json
import subprocess
from pathlib import Path

import pytest

import silofit
from silofit_common.results.curves import Curves
from silofit_common.results.description import Description
from silofit_common.results.loading import finished_results
from silofit_common.results.rates import RateTable
from silofit_common.results.validation import ValidationResult
from support.r import NEEDS_R

pytestmark = NEEDS_R
EXAMPLES = Path(__file__).parents[2] / "examples" / "papers"
# In standard errors. R's own figure is no nearer than this, where it comes from an optimiser or from steps in time.
EXACT, NUMERICAL = 1e-5, 2e-3


def in_r(*arguments):
    done = subprocess.run(["Rscript", *map(str, arguments)], capture_output=True, text=True, check=False)
    if "there is no package called" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    return done.stdout


def model_figures(model):
    for place, line in enumerate((each for each in model.coefficient_lines() if each.term in model.terms), 1):
        yield place, line.estimate, line.error
    for place, (estimate, error, _) in enumerate(model.univariable.estimates.values() if model.univariable else (), 1):
        yield f"alone {place}", estimate, error
    if model.periods:
        yield from ((f"period {at}", each.estimate, each.error) for at, each in enumerate(model.periods.effects, 1))
        yield "periods differ", model.periods.differ.statistic, None
    for what, effects in (("risk", model.effects), ("restricted", model.restricted_means)):
        lines = [*effects.of_levels(), next(iter(effects.contrasts().values()))] if effects else []
        yield from ((f"{what} {line.term}", line.estimate, line.error) for line in lines)
    for test in model.non_linearity.values():
        yield "non-linearity", test.statistic, None
    if model.gee:
        yield "correlation", model.gee.correlation, None
    yield "concordance", getattr(model, "concordance", None), getattr(model, "concordance_error", None)


def figures_of(result):
    """Yield each figure's name, its estimate, and its standard error if it is to be compared."""
    if isinstance(result, Description):
        yield from (
            (f"{each.variable} {each.group}", each.value, None) for each in result.lines if each.statistic == "mean"
        )
    elif isinstance(result, Curves):
        for curve in result.curves:
            name = " ".join(filter(None, [curve.group, curve.cause]))
            yield from ((f"{name} {time:g}", curve.at(time).estimate, None) for time in result.options.times)
            yield from ((f"restricted {name} {time:g}", *own) for time, *own in curve.restricted_means)
    elif isinstance(result, RateTable):
        for rate in (each for each in result.rates if each.start is not None):
            yield f"{rate.group} {rate.start:g}", rate.estimate, None
            yield f"{rate.group} {rate.start:g} low", rate.low, None
        yield from ((f"{group} standardised", own[0], None) for group, own in result.standardised.items())
    elif isinstance(result, ValidationResult):
        for line in result.performance.pooled_only().lines:
            yield line.statistic, line.estimate, (line.high - line.low) / 3.92 if line.statistic == "observed" else None
        yield from ((f"benefit {at:g}", benefit, None) for at, benefit, _ in result.performance.decision_curve)
    else:
        yield from model_figures(result)


def run_and_compare(folder, paper, policy):
    """Return the names of the blurred analyses."""
    out = folder / f"{paper}-out"
    names = silofit.run_study(
        sorted((folder / paper).glob("*.csv")), EXAMPLES / f"{paper}.toml", policy=policy, out=out
    )
    results = finished_results(out, names)
    assert list(results) == list(names)
    ours = {
        f"{name} {own}": (result, *figure) for name, result in results.items() for own, *figure in figures_of(result)
    }
    for name, (expected, error) in json.loads(in_r(Path(__file__).with_name("pooled.R"), folder, paper)).items():
        result, estimate, own_error = ours[name]
        if isinstance(result, ValidationResult):
            allowed, of_errors = 0.01, 0.02
        elif result.blurred:
            allowed, of_errors = error or 3.0, 0.1  # a χ² has no error
        else:
            is_numerical = "risk" in name or "restricted" in name or result.kind == "ordinal"
            share = NUMERICAL if is_numerical else EXACT
            allowed, of_errors = share * (error or abs(expected)), share
        assert estimate == pytest.approx(expected, abs=allowed), name
        if own_error:
            assert own_error == pytest.approx(error, rel=of_errors), name
    return [name for name, result in results.items() if result.blurred]


@pytest.fixture
def folder(tmp_path):
    in_r(EXAMPLES / "sites.R", tmp_path)
    (tmp_path / "policy.toml").write_text("")
    return tmp_path


def test_the_prognostic_paper_and_its_revision_on_the_same_ledger(folder):
    assert run_and_compare(folder, "prognosis", folder / "policy.toml") == ["survival"]
    assert run_and_compare(folder, "revision", folder / "policy.toml") == ["corrected", "cut-off", "landmark", "rates"]


def test_the_competing_risks_paper(folder):
    assert run_and_compare(folder, "competing", folder / "policy.toml") == ["incidence"]


def test_the_longitudinal_paper(folder):
    (folder / "policy.toml").write_text('person = "id"')
    assert run_and_compare(folder, "longitudinal", folder / "policy.toml") == ["patients", "stage"]
