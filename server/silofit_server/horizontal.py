"""A horizontal run: survey, train, evaluate."""

from silofit_common.errors import InputError
from silofit_common.job import Job
from silofit_common.model import ModelFile
from silofit_common.protocol.survey import Declare, Hello, Intent, Verify
from silofit_server.federation.federation import describe
from silofit_server.federation.secrecy import smallest_group
from silofit_server.outcome import evaluated_model
from silofit_server.session import Session
from silofit_server.strategies import STRATEGIES
from silofit_server.survey.columns import Catalogue, select
from silofit_server.survey.survey import Survey, report_rows, survey_terms


def fit_horizontal(session: Session) -> ModelFile:
    checkpoint = session.setup.store.checkpoint
    if checkpoint.survey is None:
        checkpoint.survey = take_survey(session)
        checkpoint.roster, checkpoint.smallest_group = session.federation.roster, session.federation.smallest_group
        session.save()
    else:
        _rejoin(session, checkpoint.survey)
    return evaluated_model(session, checkpoint.survey, STRATEGIES[session.job.strategy](session, checkpoint.survey))


def take_survey(session: Session) -> Survey:
    job, federation = session.job, session.federation
    federation.stage, federation.courier.digests = "the survey", {}
    if job.delta != "auto" and job.loss != "huber":
        session.note("--delta has no effect without --loss huber.")
    if job.mu != Job.model_fields["mu"].default and job.strategy != "fedprox":
        session.note("--mu has no effect without --strategy fedprox.")
    greetings = federation.ask(Hello(anchor=job.target, na=job.na, secure=federation.secure)).clear
    catalogue = Catalogue(greetings)
    catalogue.check_named(job)
    selection = select(job, catalogue, job.features, job.target, session.note)
    declared = federation.ask(Declare(selection=selection, intent=Intent.of(job))).clear
    federation.roster = report_rows(declared, session.note)
    federation.courier.digests = {site: each.digest for site, each in declared.items()}
    if federation.secure:
        federation.smallest_group = smallest_group(job, {site: greetings[site].min_group for site in federation.roster})
    survey = survey_terms(job, federation.ask, selection, declared, session.note)
    sizes = survey.standardised().scale
    if (
        job.scaling == "none"
        and job.strategy not in ("exact", "fedsvrg")
        and sizes.max(initial=1) > 30 * sizes.min(initial=1)
    ):
        session.note("The features differ widely in size, so with --scaling none training will be very slow.")
    if not survey.plan.terms:
        if job.no_intercept:
            raise InputError("No feature is left, and with --no-intercept there is nothing to fit.")
        session.note("No feature is left, so the model is only an intercept.")
    return survey


def _rejoin(session: Session, survey: Survey) -> None:
    """Pick up from the checkpoint, once the sites that are here have shown that their data is the same."""
    checkpoint, federation = session.setup.store.checkpoint, session.federation
    federation.roster, federation.smallest_group = checkpoint.roster, checkpoint.smallest_group
    courier = federation.courier
    courier.digests = {site: each.digest for site, each in survey.declared.items()}
    request = Verify(selection=survey.plan.selection, secure=federation.secure)
    _, faults = courier.exchange({site: request for site in courier.present() if site in federation.roster})
    if changed := {site: fault for site, fault in faults.items() if fault.kind in ("changed", "input")}:
        raise InputError(f"Cannot resume. {describe(changed)} Restore the data, or start over with --overwrite alone.")
    courier.exchanges, courier.traffic = checkpoint.exchanges, checkpoint.traffic
    session.setup.progress.say(f"Resuming after round {checkpoint.training.round if checkpoint.training else 0}.")
