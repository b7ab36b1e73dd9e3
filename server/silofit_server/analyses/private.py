"""A fit or a description under differential privacy. Nothing comes from a site but column names and noisy sums."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import stay_quiet
from silofit_common.design.plan import Plan, Selection
from silofit_common.design.stored import record_of
from silofit_common.job import Job, ranges
from silofit_common.limits import MAX_SITES
from silofit_common.losses.loss import Loss
from silofit_common.maths.accounting import cost_of
from silofit_common.maths.penalty import Penalty
from silofit_common.meaning import meaning_of
from silofit_common.protocol.noisy import NoisyGradient, NoisyGram, NoisyTally
from silofit_common.protocol.request import Request
from silofit_common.protocol.survey import ColumnNames, Columns, PrivateHello
from silofit_common.results.coefficients import wald_test
from silofit_common.results.description import Description, Finding, rows_of
from silofit_common.results.model import INTERCEPT, OFFSET, Covariance, Inference, ModelFile, SiteRecord
from silofit_server.analyses.analysis import Analysis
from silofit_server.federation.federation import Stage
from silofit_server.federation.mask_decision import smallest_group
from silofit_server.inference.linear import parameter_names
from silofit_server.private.descent import WHITENING, train
from silofit_server.private.public import PublicPlan, public_plan
from silofit_server.private.purse import Purse
from silofit_server.private.stages import STAGES, fit_and_covariance, floored, run_stages
from silofit_server.private.tally import described_lines
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import select

ONLY_NOISY = "training under --epsilon gives none. For a linear model, --strategy exact does"


@dataclass(frozen=True)
class Private(Analysis[Finding]):
    job: Job
    loss: Loss

    def asks(self, plan: Plan) -> list[Request]:
        job, width = self.job, plan.width
        hello = PrivateHello(
            anchor=job.outcome_columns[0], secure=job.secure != "off", cost=cost_of(job.epsilon or 0.0, job.dp_delta)
        )
        if job.describe:
            return [hello, NoisyTally(plan=public_plan(job, plan.selection, stay_quiet).layout.plan, cost=1.0)]
        gradient = NoisyGradient(
            plan=plan, cost=1.0, loss=self.loss, weights=np.zeros(width), mix=np.eye(width), clip=1.0
        )
        return [hello, NoisyGram(plan=plan, cost=1.0, mix=np.eye(width + 1), clip=1.0), *[gradient] * (not job.exact)]

    def run(self, session: Session, others: Sequence[Analysis[Any]] = ()) -> Finding:
        job, purse, checkpoint = self.job, Purse(session), session.checkpoint
        public = public_plan(job, self._greet(session, purse), session.note)
        shared: dict[str, Any] = {
            "job": job.model_dump(mode="json"),
            "secure": checkpoint.secure_reason is None,
            "secure_reason": checkpoint.secure_reason,
        }
        session.federation.stage = Stage("the noisy sums")
        if job.describe:
            sums = purse.ask(request := NoisyTally(plan=public.layout.plan, cost=purse.share(1.0))).sums
            found: dict[str, Any] = {
                "lines": described_lines(request, sums),
                "privacy": purse.guarantee(float(sums["rows"].sum())),
            }
            return Description(**shared | found, sites=self._sites(purse))
        return self._fit(purse, public, shared)

    def _greet(self, session: Session, purse: Purse) -> Selection:
        job, federation, checkpoint = self.job, session.federation, session.checkpoint
        federation.roster, why = checkpoint.roster or federation.roster, checkpoint.secure_reason or ""
        hello = PrivateHello(
            anchor=job.outcome_columns[0],
            secure=not why,
            why_unmasked=why,
            job=job.in_words(),
            meaning=meaning_of(job),
            columns=tuple(dict.fromkeys((*job.named_columns, *ranges(job.bounds), *job.declared_levels))),
            cost=min(map(purse.left, federation.roster)),
        )
        greetings: dict[str, ColumnNames] = federation.ask(hello).clear
        catalogue = Catalogue(
            {site: Columns(kinds=dict.fromkeys(each.names, "number")) for site, each in greetings.items()}
        )
        catalogue.check_named(job)
        if federation.secure:
            federation.smallest_group = smallest_group(job, {site: each.min_group for site, each in greetings.items()})
            purse.honest = min(len(greetings), *(each.min_honest_sites or MAX_SITES for each in greetings.values()))
        checkpoint.roster = federation.roster
        return select(job, catalogue, job.features, job.target, session.note)

    def _sites(self, purse: Purse) -> dict[str, SiteRecord]:
        """Their counts of rows are not known."""
        rounds = purse.state.participation
        return {
            site: SiteRecord(rows=0, dropped=0, rounds=rounds.get(site, int(self.job.exact)))
            for site in purse.session.federation.roster
        }

    def _fit(self, purse: Purse, public: PublicPlan, shared: dict[str, Any]) -> ModelFile:
        job, loss, plan, session = self.job, self.loss, public.layout.plan, purse.session
        # A family's offset is on the scale of its link, so its stages look at the target alone.
        trees = tuple(each for each in plan.selection.derived if loss.of_residual or each[0] != OFFSET)
        wide = plan.but(
            intercept=True,
            selection=plan.selection if loss.of_residual or not job.formula else plan.selection.but(derived=trees),
        )
        stages = run_stages(purse, wide, public.reach, STAGES if job.exact else WHITENING, job.exact)
        moments, used = stages.moments, slice(1 - plan.intercepts, wide.width)
        means, sds = moments[0], np.sqrt(np.maximum(np.diag(moments) - moments[0] ** 2, 0.0))
        factor = np.concatenate([np.zeros(plan.intercepts), sds[1:-1]])  # a penalty acts on standardised slopes
        penalty, covariance = Penalty(job.l1 * factor, job.l2 * factor**2), None
        if job.exact:
            weights, covariance, sigma = fit_and_covariance(stages, used, penalty)
            session.setup.store.record({"round": 1, "sites": session.federation.roster, "loss": None})
        else:
            plan, shift = (plan, 0.0) if loss.of_residual else (plan.but(offset=0.0), plan.offset)
            weights, loss = train(purse, plan, stages, loss, penalty, shift)
        to_data, names = plan.to_data_units(), parameter_names(plan)
        estimates = dict(zip(names, (to_data @ weights).tolist(), strict=True))
        centres, spreads = plan.centre + plan.scale * means[1:-1], plan.scale * sds[1:-1]
        model = ModelFile(
            **shared,
            target=str(plan.selection.target),
            link=loss.link.name,
            intercept=estimates.pop(INTERCEPT, 0.0) + plan.offset,
            coefficients=estimates,
            sites=self._sites(purse),
            rounds=1 if job.exact else job.rounds,
            exchanges=0,
            delta=loss.scale,
            terms={
                t.name: record_of(t, *each)
                for t, *each in zip(plan.terms, centres.tolist(), spreads.tolist(), strict=True)
            },
            levels={column: list(levels) for column, levels in plan.levels.items()},
            reference_levels=public.layout.references,
            derived=plan.selection.trees,
            features=public.shapes.features,
            knots=public.shapes.knots,
            groups={label: group for label, group in public.layout.groups.items() if len(group) > 1},
            target_mean=wide.offset + means[-1],
            target_sd=sds[-1],
            privacy=purse.guarantee(stages.rows),
            no_inference_reason=None if job.exact else ONLY_NOISY,
        )
        if not np.allclose(floored(last := stages.done[-1]), last.gram, atol=1e-6 * last.sd) and job.exact:
            session.note(
                "Warning: in some direction the noise is as large as the data, so the coefficients are shrunk "
                "and their "
                "intervals may be too narrow. Use fewer terms, tighter --bounds or a larger --epsilon."
            )
        if covariance is not None and job.penalised:
            model.no_inference_reason = (
                "a penalty biases the coefficients, so the usual standard errors would not be valid"
            )
        elif covariance is not None:
            _add_errors(model, to_data @ covariance @ to_data.T, names, sigma)
        return model


def _add_errors(model: ModelFile, covariance: Floats, names: list[str], sigma: float) -> None:
    centring = np.eye(len(names))
    if INTERCEPT in names:
        centring[0, 1:] = [term.mean for term in model.terms.values()]
    model.standard_errors = dict(zip(names, np.sqrt(np.diag(covariance)).tolist(), strict=True))
    model.covariance, model.df_resid = (
        Covariance(terms=names, matrix=covariance.tolist()),
        max(rows_of(model) - len(names), 1),
    )
    model.inference = Inference(
        kind="noisy", sigma=sigma, normal=True, centred_covariance=(centring @ covariance @ centring.T).tolist()
    )
    for label, group in model.groups.items():
        places = [names.index(name) for name in group]
        test = wald_test(
            np.array([model.coefficients[name] for name in group]), covariance[np.ix_(places, places)], math.inf
        )
        model.tests |= {label: test} if test else {}
