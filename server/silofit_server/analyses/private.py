"""Fits and descriptions under differential privacy. Nothing comes from a site but column names and noisy sums."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.plan import INTERCEPT, Plan
from silofit_common.design.selection import OFFSET, Selection
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.limits import MAX_SITES
from silofit_common.maths.penalty import Penalty
from silofit_common.results.description import Description
from silofit_common.results.estimates import Estimates
from silofit_common.results.inference import CovarianceMatrix, Inference
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.results.sites import SiteRecord
from silofit_common.results.terms import record_of
from silofit_common.spec.analyses import Analysis, Describe, ExactRegression, Fitting, Noise, RegressionByRounds
from silofit_common.spec.meaning import meaning_of
from silofit_common.statistics.noisy import NoisyGradient, NoisyGram, NoisyTally
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import ColumnNames, Columns, PrivateHello
from silofit_server.analyses.procedure import Procedure
from silofit_server.federation.federation import Stage
from silofit_server.federation.mask_decision import smallest_group
from silofit_server.inference.errors import PENALISED
from silofit_server.private.budget import PrivacyBudget
from silofit_server.private.descent import WHITENING, train
from silofit_server.private.public import PublicPlan, public_description, public_plan
from silofit_server.private.stages import STAGES, Stages, fit_and_covariance, floored, run_stages
from silofit_server.private.tally import described_lines
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import select_description, select_model

ONLY_NOISY = "training under --epsilon gives none. For a linear model, --strategy exact does"
Kind = TypeVar("Kind", bound=Analysis)
FitKind = TypeVar("FitKind", bound=Fitting)


@dataclass(frozen=True)
class WithNoise(Procedure[Result], Generic[Kind]):
    analysis: Kind
    noise: Noise

    @abstractmethod
    def noisy_requests(self, plan: Plan) -> list[Request]: ...

    @abstractmethod
    def run_with(self, budget: PrivacyBudget, selection: Selection) -> Result: ...

    def asks(self, plan: Plan) -> list[Request]:
        hello = PrivateHello(anchor=self.analysis.anchor, secure=self.analysis.secure != "off", cost=self.noise.cost)
        return [hello, *self.noisy_requests(plan)]

    def run(self, session: Session) -> Result:
        budget = PrivacyBudget(session, self.noise)
        selection = self._greet(session, budget)
        session.federation.stage = Stage("the noisy sums")
        return self.run_with(budget, selection)

    def _greet(self, session: Session, budget: PrivacyBudget) -> Selection:
        analysis = self.analysis
        federation = session.federation
        federation.roster = session.checkpoint.roster or federation.roster
        why_unmasked = session.checkpoint.secure_reason or ""
        public = self.noise.public
        hello = PrivateHello(
            anchor=analysis.anchor,
            secure=not why_unmasked,
            why_unmasked=why_unmasked,
            job=session.job.options.in_words(),
            meaning=meaning_of(analysis),
            columns=tuple(dict.fromkeys((*analysis.named_columns, *public.bounds, *public.levels))),
            cost=min(map(budget.unspent, federation.roster)),
        )
        greetings: dict[str, ColumnNames] = federation.ask(hello).clear
        catalogue = Catalogue(
            {site: Columns(kinds=dict.fromkeys(each.names, "number")) for site, each in greetings.items()}
        )
        catalogue.check_named(analysis)
        if federation.secure:
            federation.smallest_group = smallest_group(
                analysis, {site: each.min_group for site, each in greetings.items()}
            )
            budget.honest = min(len(greetings), *(each.min_honest_sites or MAX_SITES for each in greetings.values()))
        session.checkpoint.roster = federation.roster
        return self.select(catalogue, session.note)


def _site_records(rounds: Mapping[str, int]) -> dict[str, SiteRecord]:
    """Return the sites' records, whose counts of rows are not known."""
    return {site: SiteRecord(rows=0, dropped=0, rounds=count) for site, count in rounds.items()}


class DescribeWithNoise(WithNoise[Describe]):
    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        return select_description(self.analysis, catalogue)

    def public_outline(self, selection: Selection, note: Say) -> Plan:
        return public_description(selection)

    def noisy_requests(self, plan: Plan) -> list[Request]:
        return [NoisyTally(plan=public_description(plan.selection), cost=1.0)]

    def run_with(self, budget: PrivacyBudget, selection: Selection) -> Description:
        request = NoisyTally(plan=public_description(selection), cost=budget.share(1.0))
        sums = budget.ask(request).sums
        return Description(
            **budget.session.facts,
            lines=described_lines(request, sums),
            privacy=budget.guarantee(float(sums["rows"].sum())),
            sites=_site_records(dict.fromkeys(budget.session.federation.roster, 1)),
        )


class FitWithNoise(WithNoise[FitKind]):
    """It begins with noisy Gram matrices, in stages."""

    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        return select_model(self.analysis, catalogue, note)

    def public_outline(self, selection: Selection, note: Say) -> Plan:
        return public_plan(self.analysis, selection, note).layout.plan

    def noisy_requests(self, plan: Plan) -> list[Request]:
        return [NoisyGram(plan=plan, cost=1.0, mix=np.eye(plan.width + 1), clip=1.0)]

    def stages(self, budget: PrivacyBudget, public: PublicPlan, shares: Sequence[float], fits: bool) -> Stages:
        plan = public.layout.plan
        selection = plan.selection
        if not self.analysis.model.loss.of_residual:  # a family's offset is on the scale of its link
            selection = selection.but(derived=tuple(each for each in selection.derived if each[0] != OFFSET))
        return run_stages(budget, plan.but(intercept=True, selection=selection), public.reach, shares, fits)

    def penalty(self, plan: Plan, stages: Stages) -> Penalty:
        """Return the job's penalty, which acts on standardised slopes."""
        sizes = np.concatenate([np.zeros(plan.intercepts), stages.sds[1:-1]])
        return Penalty(self.analysis.model.l1 * sizes, self.analysis.model.l2 * sizes**2)

    def model(self, budget: PrivacyBudget, public: PublicPlan, stages: Stages, fit: Fit) -> ModelFile:
        layout = public.layout
        plan = fit.plan
        means = stages.moments[0]
        values = dict(zip(plan.coefficient_names, plan.in_data_units(fit.coefficients).tolist(), strict=True))
        centres = (plan.centre + plan.scale * means[1:-1]).tolist()
        moments = zip(plan.terms, centres, (plan.scale * stages.sds[1:-1]).tolist(), strict=True)
        return ModelFile(
            **budget.session.facts,
            target=str(plan.selection.target),
            link=fit.loss.link.name,
            intercept=values.pop(INTERCEPT, 0.0),
            coefficients=values,
            sites=_site_records(fit.participation),
            rounds=fit.rounds,
            delta=fit.loss.scale,
            terms={term.name: record_of(term, mean, sd) for term, mean, sd in moments},
            levels={column: list(levels) for column, levels in plan.levels.items()},
            reference_levels=layout.references,
            derived=plan.selection.trees,
            features=public.shapes.features,
            knots=public.shapes.knots,
            groups={label: group for label, group in layout.groups.items() if len(group) > 1},
            target_mean=layout.plan.target_centre + means[-1],
            target_sd=stages.sds[-1],
            privacy=budget.guarantee(stages.rows),
        )


class FitExactlyWithNoise(FitWithNoise[ExactRegression]):
    def run_with(self, budget: PrivacyBudget, selection: Selection) -> ModelFile:
        session = budget.session
        public = public_plan(self.analysis, selection, session.note)
        plan = public.layout.plan
        stages = self.stages(budget, public, STAGES, fits=True)
        used = slice(1 - plan.intercepts, len(plan.terms) + 1)
        coefficients, covariance, sigma = fit_and_covariance(stages, used, self.penalty(plan, stages))
        session.setup.store.record({"round": 1, "sites": session.federation.roster, "loss": None})
        fit = Fit(
            plan=plan,
            coefficients=coefficients,
            likelihood=self.analysis.model.likelihood,
            spread=sigma,
            participation=dict.fromkeys(session.federation.roster, 1),
        )
        model = self.model(budget, public, stages, fit)
        last = stages.done[-1]
        if not np.allclose(floored(last), last.gram, atol=1e-6 * last.sd):
            session.note(
                "Warning: in some direction the noise is as large as the data, so the coefficients are shrunk and "
                "their intervals may be too narrow. Use fewer terms, tighter --bounds or a larger --epsilon."
            )
        if self.analysis.model.penalised:
            model.no_inference_reason = PENALISED
        else:
            _add_errors(model, plan.to_data_units() @ covariance @ plan.to_data_units().T, sigma)
        return model


class TrainWithNoise(FitWithNoise[RegressionByRounds]):
    def noisy_requests(self, plan: Plan) -> list[Request]:
        outline = Fit.outline(plan, self.analysis.model.likelihood)
        return [
            *super().noisy_requests(plan),
            NoisyGradient(**outline.at_loss, cost=1.0, mix=np.eye(plan.width), clip=1.0),
        ]

    def run_with(self, budget: PrivacyBudget, selection: Selection) -> ModelFile:
        public = public_plan(self.analysis, selection, budget.session.note)
        stages = self.stages(budget, public, WHITENING, fits=False)
        centred = public.layout.plan
        plan = centred if self.analysis.model.loss.of_residual else centred.but(target_centre=0.0)
        shift = centred.target_centre - plan.target_centre
        coefficients, loss = train(self.analysis, budget, plan, stages, self.penalty(plan, stages), shift)
        fit = Fit(
            plan=plan,
            coefficients=coefficients,
            likelihood=SumOfLosses(loss=loss),
            spread=0.0,
            participation={site: budget.state.participation.get(site, 0) for site in budget.session.federation.roster},
            rounds=self.analysis.rounds,
        )
        model = self.model(budget, public, stages, fit)
        model.no_inference_reason = ONLY_NOISY
        return model


def _add_errors(model: ModelFile, covariance: Floats, sigma: float) -> None:
    names = list(model.values)
    estimates = Estimates(names, np.array(list(model.values.values())), covariance, math.inf)
    centring = np.eye(len(names))
    if model.has_intercept:
        centring[0, 1:] = [term.mean for term in model.terms.values()]
    model.standard_errors = estimates.errors
    model.covariance = CovarianceMatrix(terms=names, matrix=covariance.tolist())
    model.df_resid = max(model.rows - len(names), 1)
    model.tests = estimates.tests_of(model.groups)
    centred = estimates.combined(centring).covariance.tolist()
    model.inference = Inference(kind="noisy", sigma=sigma, normal=True, centred_covariance=centred)
