"""From what an analyst sent to a study. Nothing that it names is opened or run."""

import hashlib
import json
from dataclasses import replace

from pydantic import ValidationError

from silofit_common.errors import InputError, first_problem
from silofit_common.files import parse_toml
from silofit_common.limits import MAX_STUDY_BYTES, MAX_SUBMISSION_BYTES
from silofit_common.migrations.formats import SUBMISSION_FORMAT, versioned
from silofit_common.results.loading import parse_model
from silofit_common.results.studies import options_of
from silofit_common.spec.options import Options, check_no_rule_is_named
from silofit_common.spec.strategies import is_own
from silofit_common.spec.study import Study, study_of
from silofit_common.wire.desk import Submission

ORIGIN = "The study"


def parse_submission(data: bytes) -> Submission:
    if len(data) > MAX_SUBMISSION_BYTES:
        raise InputError(f"A study with its models may have {MAX_SUBMISSION_BYTES >> 20} MiB, and this has more.")
    try:
        submission = Submission.model_validate(versioned(data, "This", "submission", SUBMISSION_FORMAT))
    except ValidationError as error:
        raise InputError(f"The submission is malformed ({first_problem(error)}).") from None
    if len(submission.study) > MAX_STUDY_BYTES:
        raise InputError(f"A study file may have {MAX_STUDY_BYTES >> 10} KiB, and this has more.")
    return submission


def study_in(submission: Submission, analyst: str) -> Study:
    """Return the submitted study. `analyst` is the name on the sender's certificate, whatever the file says."""

    def stored_model(name: str) -> Options:
        if name not in submission.models:
            raise InputError(f"The model '{name}' did not come with the submission.")
        return options_of(parse_model(submission.models[name], name))

    study = study_of(parse_toml(submission.study, ORIGIN), ORIGIN, stored_model, {})
    for job in study.analyses.values():
        if is_own(job.options.strategy):
            raise InputError("A submitted study can name no code, so it cannot have a strategy of your own.")
        check_no_rule_is_named(job.options)
        if job.options.init not in (None, "random"):
            raise InputError("A submitted study can name no file on the server, so it cannot have init.")
        if job.analysis.lacks_source:
            raise InputError("A transfer needs source, the name of the site that has the labels.")
    return replace(study, analyst=analyst, models={name: text.encode() for name, text in submission.models.items()})


def fingerprint_of(submission: Submission, analyst: str) -> str:
    """Return a hash that leaves out comments, spacing, the order of keys, and the sites."""
    keys = parse_toml(submission.study, ORIGIN)
    return hashlib.sha256(
        json.dumps([keys, submission.models, analyst], sort_keys=True, default=str).encode()
    ).hexdigest()
