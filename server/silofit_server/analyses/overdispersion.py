"""Automatic errors for counts: robust ones, where overdispersion makes the classical ones too small."""

from dataclasses import replace

from silofit_common.console import stay_quiet
from silofit_common.errors import InputError
from silofit_common.results.model import ModelFile
from silofit_server.federation.federation import RefusalError
from silofit_server.inference.bread import rebased
from silofit_server.inference.covariance import HC1, Evidence
from silofit_server.inference.linear import add_inference
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

MUCH_LARGER = 1.2


def allow_for_overdispersion(session: Session, survey: Survey, fit: Fit, model: ModelFile, evidence: Evidence) -> None:
    """Give the model robust errors in place of its classical ones, if any is over a fifth larger.

    The sites are asked for them only if the counts vary more than the family expects.
    """
    if not (model.standard_errors and model.glm and (model.glm.dispersion or 0) > 1):
        return
    [request] = HC1().needs(fit)
    try:
        evidence = replace(evidence, sums={**evidence.sums, **session.federation.ask(request).sums})
    except RefusalError as error:
        raise InputError(
            f"The counts vary more than the family expects, so they may need robust errors. {error} For errors that "
            "take no account of that, give --errors classical."
        ) from None
    fit = rebased(fit, evidence.sums)
    robust = model.model_copy()
    add_inference(robust, survey, fit, HC1(), evidence, stay_quiet)
    errors = robust.standard_errors or {}
    growth = max(((errors[name] or 0) / error for name, error in model.standard_errors.items() if error), default=0)
    if growth > MUCH_LARGER:
        add_inference(model, survey, fit, HC1(), evidence, stay_quiet)
        session.note(
            f"The counts show overdispersion, so the standard errors are robust (HC1). They are up to {growth:.2f} "
            "times the classical ones, which --errors classical gives."
        )
