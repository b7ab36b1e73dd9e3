"""What --init FILE stands for."""

from pathlib import Path

from silofit_client.tables.reading import Source, require_file
from silofit_common.job import Job, make_job
from silofit_common.model import ModelFile

# Enough of a ridge to fit a table with fewer rows than terms.
TINY_RIDGE = 1e-6


def starting_model(job: Job) -> ModelFile | None:
    if job.init is None or job.init == "random" or job.exact:
        return None
    path = Path(job.init)
    if path.is_dir() or path.suffix.lower() == ".json":
        return ModelFile.load(path)
    from silofit.launch.local import Launch, launch

    require_file(path)
    shared = job.model_dump(include={"target", "features", "categorical", "na", "missing", "no_intercept", "id_column"})
    return launch({"--init": Source(path)}, make_job(**shared, strategy="exact", l2=TINY_RIDGE), Launch("inline")).model
