"""A regression under multiple imputation: complete the tables, fit each, and pool the fits."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan, Recipe
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Level, Number, Term
from silofit_common.errors import InputError
from silofit_common.likelihoods.likelihood import Likelihood, SumOfLosses
from silofit_common.likelihoods.residuals import Squared
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import ExactRegression, ModelSpec
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.imputation import Chained, Models, as_sent
from silofit_common.statistics.request import Request
from silofit_server.analyses.exact import FitExactly
from silofit_server.analyses.surveyed import Surveyed
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.inference.rubin import pooled_model
from silofit_server.session.progress import Progress
from silofit_server.session.session import Session
from silofit_server.session.store import Store
from silofit_server.solvers.chained import CYCLES, Chains
from silofit_server.survey.moments import pooled_moments
from silofit_server.survey.survey import Survey

FEWEST_SPARE_ROWS = 10


@dataclass(frozen=True)
class FitImputed(Surveyed[ExactRegression, ModelFile]):
    each: FitExactly  # fits one completed table

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        recipe = outline_recipe(self.analysis.model, plan)
        draws = np.zeros((1, 1, Models(plan, recipe).draw_size))
        chained = Chained(plan=plan, recipe=recipe, draws=draws)
        return [Gram(plan=plan, weighted=False), chained]

    def asks(self, plan: Plan) -> list[Request]:
        return [*self.each.asks(plan), *self.asks_after_survey(plan)]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        each = self.each.settled(session, survey)
        session.federation.stage = Stage("the imputation")
        model = each.analysis.model
        ask = session.federation.ask
        robust = each.has_robust_errors
        has_sampling_weights = robust and survey.plan.selection.row_weights is not None
        recipe = find_recipe(model, ask, survey, has_sampling_weights)
        if recipe is None:
            session.note("No cell of a feature is missing, so nothing is imputed.")
            return each.with_effects(session, survey)

        for site, declared in survey.declared.items():
            if lacking := [name for name, cells in declared.filled.items() if cells >= declared.rows]:
                session.note(
                    f"Warning: no row at '{site}' has {listing(lacking)}. All its values there are imputed, as if the "
                    "other sites' relations held there too."
                )

        # Robust errors say that the family's variance may not hold, and only that of a yes or a no always does.
        dispersion = None
        is_yes_or_no = model.loss.outcome.is_yes_or_no and is_binary(survey.target_mean, survey.target_sd)
        if model.loss.known_dispersion and (is_yes_or_no or model.likelihood.has_baseline or not robust):
            dispersion = 1.0 if has_sampling_weights else 1 / survey.plan.mean_weight
        chains = list(Chains(ask, survey, recipe, dispersion).run(self.analysis.imputations or 0, self.analysis.seed))

        # The first completed table speaks for all: its notes are kept, and it is the one round of the history.
        silent = replace(session, setup=replace(session.setup, store=Store(None, session.job), progress=Progress()))
        models = []
        for imputed in chains:
            completed = survey.but(plan=survey.plan.but(imputed=imputed))
            models.append(each.with_effects(silent if imputed.chain else session, completed))
            each = each.with_errors_of(models[0])
        return pooled_model(models, CYCLES)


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
    mean, sd, _, counts, _ = pooled_moments(ask, Plan.unscaled(selection, tuple(terms), levels), survey.rows)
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
