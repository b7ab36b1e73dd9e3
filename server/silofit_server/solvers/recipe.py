"""What to impute, and from what: the features that are drawn, and those that follow from them."""

from itertools import combinations

import numpy as np

from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan, Recipe
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Level, Number, Term
from silofit_common.errors import InputError
from silofit_common.likelihoods.likelihood import Likelihood, SumOfLosses
from silofit_common.likelihoods.mse import Squared
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.imputation import as_sent
from silofit_server.federation.totals import Ask
from silofit_server.survey.moments import pooled_moments
from silofit_server.survey.survey import Survey

FEWEST_SPARE_ROWS = 10


def outcome_likelihood(model: ModelSpec) -> Likelihood:
    """Return the model of the outcome. A loss such as Huber's is none, so normal errors stand in for it."""
    return model.likelihood if model.loss.is_a_likelihood else SumOfLosses(loss=Squared())


def outline_recipe(model: ModelSpec, plan: Plan) -> Recipe:
    """Return a recipe that imputes nothing, for the list of what an analysis will ask."""
    base = Plan.unscaled(plan.selection, (), {}).but(sites=plan.sites)
    return Recipe(base=base, likelihood=as_sent(outcome_likelihood(model)))


def find_recipe(model: ModelSpec, ask: Ask, survey: Survey, has_sampling_weights: bool) -> Recipe | None:
    """Return the recipe, or None if no cell is missing."""
    selection = survey.plan.selection
    levels = survey.plan.levels
    terms: list[Term] = [Number(column=name) for name in selection.features if name not in selection.categorical]
    terms += [Level(column=name, level=level) for name, each in levels.items() for level in each[1:]]
    names = [term.reads[0][0] for term in terms]
    mean, sd, _, counts = pooled_moments(ask, Plan.unscaled(selection, tuple(terms), levels), survey.rows)
    present = dict(zip(names, counts.round().tolist(), strict=False))
    gapped = sorted((name for name in present if present[name] < survey.rows), key=lambda name: -present[name])
    if not gapped:
        return None

    passive = _passive(selection, [term.number for term in terms if term.number], gapped)
    drawn = [name for name in gapped if name not in passive]
    _refuse_shared_columns(selection, drawn)
    kept = [place for place, name in enumerate(names) if name not in passive]
    for name in drawn:
        if present[name] < len(kept) + FEWEST_SPARE_ROWS:
            raise InputError(f"Column '{name}' has too few values to impute the rest from. Leave it out.")

    sd = sd * np.sqrt(survey.rows / np.maximum(counts, 1))  # of the cells that have a value
    yes_or_no = [names[place] for place in kept if terms[place].number and is_binary(mean[place], sd[place])]
    is_scaled = np.array([terms[place].scaled and names[place] not in yes_or_no for place in kept])
    base = Plan(
        selection=selection,
        terms=tuple(terms[place] for place in kept),
        levels={name: each for name, each in levels.items() if name not in passive},
        fill=mean[kept],
        centre=np.where(is_scaled, mean[kept], 0.0),
        scale=np.where(is_scaled & (sd[kept] > 0), sd[kept], 1.0),
        sites=survey.plan.sites,
    )
    return Recipe(
        base=base,
        likelihood=as_sent(outcome_likelihood(model)),
        drawn=tuple(drawn),
        yes_or_no=tuple(yes_or_no),
        passive=tuple(passive),
        has_sampling_weights=has_sampling_weights,
    )


def _passive(selection: Selection, numbers: list[str], gapped: list[str]) -> list[str]:
    """Return the features with gaps that follow from other features with gaps."""
    passive: list[str] = []
    for name in sorted(gapped, key=lambda name: -len(str(selection.trees.get(name, "")))):  # the outermost first
        tree = selection.in_terms_of(name, [each for each in numbers if each not in passive])
        if tree and not set(tree.columns).isdisjoint(gapped):
            passive.append(name)
    return passive


def _refuse_shared_columns(selection: Selection, drawn: list[str]) -> None:
    for first, second in combinations(drawn, 2):
        if shared := [each for each in selection.sources_of(first) if each in selection.sources_of(second)]:
            raise InputError(
                f"--missing impute cannot keep {first} and {second} consistent: both have gaps and read '{shared[0]}'. "
                "Make each column that they read a term of its own, or write the curve with ns() or poly(), "
                "or the product as an interaction."
            )
