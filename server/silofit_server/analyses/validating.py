"""Validating a model that has been fitted: its terms and its event must mean the same in these sites' rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.formula.status import NO_AND_YES, event_of
from silofit_common.formula.tree import Expr, column_named
from silofit_common.formula.wording import condition_in_words
from silofit_common.names import find_level, key, listing
from silofit_common.results.model import ModelFile
from silofit_common.results.survival import FlexibleModel
from silofit_common.results.terms import term_of
from silofit_common.results.validation import ValidationResult
from silofit_common.spec.analyses import Validation
from silofit_common.statistics.performance import Horizon
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import Declaration
from silofit_server.analyses.performance import performance_of, performance_requests
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import declare, opening_requests
from silofit_server.federation.federation import Stage
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.levels import shared_levels
from silofit_server.survey.outcomes import check_nothing_competes, with_outcome_levels, yes_or_no_levels
from silofit_server.survey.selection import select_model
from silofit_server.survey.status import levels_of_the_column
from silofit_server.survey.survey import site_record


@dataclass(frozen=True)
class Validate(Procedure[ValidationResult]):
    analysis: Validation

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        return select_model(self.analysis, catalogue, note)

    def outline(self, selection: Selection) -> Plan:
        return super().outline(selection).but(sites=("each site",) if self.analysis.model.site_effects else ())

    def check_levels(self, selection: Selection, declared: Mapping[str, Declaration]) -> None:
        with_outcome_levels(self.analysis, selection, declared)
        if self.analysis.horizon:
            check_nothing_competes(self.analysis, selection, declared)

    def asks(self, plan: Plan) -> list[Request]:
        scored = {"plan": plan, "coefficients": np.zeros(plan.width), "loss": self.analysis.model.loss}
        horizon = self.analysis.horizon and Horizon(time=self.analysis.horizon)
        return [*opening_requests(self.analysis, plan), *performance_requests(scored, horizon or None)]

    def run(self, session: Session) -> ValidationResult:
        model = session.earlier_model
        selection, declared = declare(session, self)
        selection = with_outcome_levels(self.analysis, selection, declared)
        self._check_levels(model, selection, declared)
        session.federation.stage = Stage("the validation")
        scored = self._scored(model, selection, [site for site, each in declared.items() if each.rows])
        if model.site_intercepts and not self.analysis.model.site_effects:
            session.note("The model has an intercept for each of its sites. These predictions use their mean.")
        horizon = self._horizon(model, scored["plan"])
        sites = {site: site_record(each) for site, each in declared.items()}
        return ValidationResult(
            target=model.target,
            event=event_of(selection.trees.get(str(selection.target)) or column_named(model.target))
            if model.has_event
            else None,
            is_internal={
                site: 0 if site in session.checkpoint.hides_rows else each.rows for site, each in sites.items()
            }
            == {site: each.rows for site, each in model.sites.items()},
            performance=performance_of(session, scored, model.target_mean, session.federation.roster, horizon),
            labels=model.labels | {name: label for each in declared.values() for name, label in each.labels.items()},
            sites=sites,
            **session.facts,
        )

    def _horizon(self, model: ModelFile, plan: Plan) -> Horizon | None:
        if (time := self.analysis.horizon) is None:
            return None
        if not isinstance(model, FlexibleModel):
            return Horizon(time=time)
        [at_the_means], _ = model.log_hazard(np.append(model.term_means, 0.0)[None], time, None)
        return Horizon(time=time, log_hazard=at_the_means + (model.intercept if plan.sites else 0.0))

    def _check_levels(self, model: ModelFile, selection: Selection, declared: dict[str, Declaration]) -> None:
        """Refuse a level that the model does not know, which it would predict as if it were the reference."""
        known = {key(column): levels for column, levels in model.levels.items()}
        read = {key(column) for record in model.terms.values() for column, _ in term_of(record).reads}
        for column in selection.categorical:
            if key(column) in read and key(column) not in known:
                raise InputError(f"The model takes '{column}' as a number, and here it holds words.")
            found = shared_levels(self.analysis, column, declared, ()) if key(column) in known else ()
            if new := [level for level in found if not find_level(level, known[key(column)])]:
                raise InputError(
                    f"The model does not know the level {listing(new)} of '{column}'. Leave those rows out with where, "
                    "or merge the level into another with recode."
                )
        self._check_outcome(model, selection, declared)

    def _check_outcome(self, model: ModelFile, selection: Selection, declared: dict[str, Declaration]) -> None:
        """Refuse an event that is not the model's, unless --event or --censored says what it is."""
        name = str(selection.target)
        here = selection.trees.get(name) or column_named(name)
        options = model.options
        is_restated = (self.analysis.model.event, self.analysis.model.censored) != (options.event, options.censored)
        if not model.has_event or is_restated:
            return
        words, is_stated = yes_or_no_levels(self.analysis, selection, declared)
        if not _is_the_same_event(model, event_of(here), levels_of_the_column(here, declared), is_stated):
            levels = listing(levels_of_the_column(here, declared) or words) or "other levels"
            raise InputError(
                f"The model's event is {condition_in_words(model.event)}, and here its outcome has {levels}. "
                'Say which level is the event, as in --event "LEVEL", or use --recode.',
                for_sites=f"The outcome '{model.target}' has other levels here than the model was fitted to.",
            )

    def _scored(self, model: ModelFile, selection: Selection, sites: list[str]) -> dict[str, Any]:
        """Return the model's own terms, in the data's units. Its columns are spelled as these sites spell them."""
        spellings = {key(name): name for name in (*selection.features, *selection.trees)}
        for name, tree in model.derived.items():  # with the constants of scale()
            if key(name) in spellings and not (name == model.target and model.has_event):
                selection = selection.with_tree(spellings[key(name)], tree)
        terms = tuple(term_of(record).renamed(lambda name: spellings[key(name)]) for record in model.terms.values())
        levels = {spellings[key(column)]: tuple(each) for column, each in model.levels.items()}
        own = model.site_intercepts if self.analysis.model.site_effects and model.site_intercepts else {}
        if own and (new := [site for site in sites if site not in own]):
            raise InputError(f"The model has no intercept for {listing(new)}.")
        plan = Plan.unscaled(selection, terms, levels).but(fill=model.term_means, sites=tuple(own))
        coefficients = np.array([*(own.values() or [model.intercept]), *model.coefficients.values()])
        return {"plan": plan, "coefficients": coefficients, "loss": model.loss}


def _is_the_same_event(model: ModelFile, event: Expr, levels: list[str], is_stated: bool) -> bool:
    """Return whether the event here is the model's.

    `levels` are the common ones of the outcome's column here, and `is_stated` is whether they say what the event is.
    If the model's event is a word, it must be that word here. A 1, a 2, a TRUE and a yes stand for each other.
    A word such as "dead" does not stand for them, since the model's 1 may have meant survival.
    """
    if event.op != "is" or model.event.op != "is":
        return True
    ours, theirs = key(event.labels[0]), key(model.event.labels[0])
    if ours == theirs:  # which it always is where a condition names the level, even one that these files do not use
        known = model.column_schema.get(model.event.columns[0])
        return not (levels and known and known.levels) or bool(
            find_level(theirs, levels) or model.options.recode or all(find_level(each, known.levels) for each in levels)
        )
    return is_stated and {ours, theirs} <= {"2", *(yes for _, yes in NO_AND_YES)}
