"""Version 0.1 trained a formula or a study by FedAvg, unless it named another strategy."""

from silofit_common.spec.job import Job
from silofit_common.spec.options import Options


def options_in_0_1(job: Job) -> Options:
    """Return what that version made of the same file."""
    if not job.is_exact_by_default:
        return job.options
    with_noise = {"local_epochs": 1} if job.options.epsilon else {}
    return job.options.model_copy(update={"strategy": "fedavg"} | with_noise)


def as_it_began(job: Job, began: Options) -> Job:
    """Return the job with the strategy that its run began with."""
    return Job.of(options_in_0_1(job)) if began.strategy == "fedavg" and job.is_exact_by_default else job
