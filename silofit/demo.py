"""`silofit demo`: the Palmer penguins, with real server and client processes."""

import csv
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from silofit.compare.baselines import Judge, fit_alone, pooled_fit
from silofit.compare.shards import write_table
from silofit.launch.local import launch_model, launch_study
from silofit.launch.order import Launch
from silofit.predict import prediction
from silofit.study_files import read_study
from silofit_client.tables.reading import Source
from silofit_common.console import say, stay_quiet
from silofit_common.design.plan import INTERCEPT
from silofit_common.figures import number
from silofit_common.files import refuse_finished_model, write_atomically
from silofit_common.results.fitted import predict
from silofit_common.results.model import ModelFile
from silofit_common.seeds import generator
from silofit_common.spec.job import Job, make_job
from silofit_common.text_table import TextTable
from silofit_server.report.summary import study_text, summary_text
from silofit_server.session.progress import Progress, on_standard_error

PENGUINS = Path(__file__).parent / "data" / "penguins.csv"
STUDY = PENGUINS.with_name("study.toml")
TARGET = "body_mass_g"
FEATURES = ("bill_length_mm", "bill_depth_mm", "flipper_length_mm", "sex")
CREDIT = "Data: Palmer penguins (CC0). Gorman and Palmer Station LTER; Horst, Hill and Gorman."
_FIXED_STEP = {"lr": 0.02, "local_epochs": 20}
# Each has a heading, a folder and its options.
FITS: list[tuple[str, str, dict[str, Any]]] = [
    ("FedAvg", "fixed-step", {"strategy": "fedavg", **_FIXED_STEP}),
    ("FedProx", "fedprox", {"strategy": "fedprox", "mu": 10, **_FIXED_STEP}),
    ("--lr auto", "", {"strategy": "fedavg"}),
    ("Exact", "exact", {"strategy": "exact"}),
]
OWN_LABELS = 12
OVERLAP = 100


def penguins() -> list[dict[str, str]]:
    with PENGUINS.open(encoding="utf-8", newline="") as file:
        return [{"id": f"P{number:03}"} | row for number, row in enumerate(csv.DictReader(file), 1)]


def _write(path: Path, rows: list[dict[str, str]], columns: tuple[str, ...]) -> Source:
    write_table(path, {name: [row[name].replace("NA", "") for row in rows] for name in columns})
    return Source(path)


def write_islands(folder: Path) -> dict[str, Source]:
    birds = penguins()
    islands = sorted({bird["island"] for bird in birds})
    return {
        name: _write(folder / f"{name}.csv", [b for b in birds if b["island"] == name], (*FEATURES, TARGET))
        for name in islands
    }


def run_demo(mode: str, out: Path | None, overwrite: bool) -> str:
    out = out or Path(tempfile.mkdtemp(prefix="silofit-demo-"))
    if not overwrite:
        refuse_finished_model(out)
    text = {"horizontal": _horizontal, "vertical": _vertical, "transfer": _transfer, "study": _study}[mode](out)
    return f"\n{text}\n\n{CREDIT}\nThe sites' files are in {out / 'sites'}, and the report is {out / 'report.html'}."


@dataclass
class _NoRepeats(Progress):
    """The demo's fits share their sites, and so most of their notes."""

    said: set[str]
    shown: Progress = field(default_factory=on_standard_error)

    def say(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            self.shown.say(message)

    def round(self, done: int, total: int, loss: float, name: str = "loss") -> None:
        self.shown.round(done, total, loss, name)

    def close(self) -> None:
        self.shown.close()


@contextmanager
def _careful(out: Path, said: set[str]) -> Iterator[Launch]:
    with tempfile.TemporaryDirectory() as folder:
        (policy := Path(folder) / "policy.toml").write_text('disclosure = "refuse"')
        yield Launch(runtime="grpc", out=out, policy=policy, overwrite=True, progress=_NoRepeats(said))


def _federate(sources: Mapping[str, Source], job: Job, out: Path, said: set[str] | None = None) -> ModelFile:
    with _careful(out, set() if said is None else said) as how:
        return launch_model(sources, job, how)


def _horizontal(out: Path) -> str:
    islands = write_islands(out / "sites")
    job = make_job(target=TARGET)
    say("Three islands weigh their own penguins. Each is a process of its own, and sends masked sums over gRPC.")
    models: dict[str, ModelFile | None] = {}
    said: set[str] = set()
    for name, folder, options in FITS:
        models[name] = _federate(islands, make_job(target=TARGET, **options), out / folder, said)
    with tempfile.TemporaryDirectory() as folder_name:
        pooled, _ = pooled_fit({"all": _write(Path(folder_name) / "all.csv", penguins(), (*FEATURES, TARGET))}, job)
    models |= {"pooled": pooled} | {name: fit_alone(name, source, job, pooled) for name, source in islands.items()}
    judge = Judge(islands, job, pooled)
    fits = {name: model for name, model in models.items() if model}
    lines = [[INTERCEPT, *(number(model.intercept) for model in fits.values())]]
    lines += [
        [term, *(number(model.coefficients.get(term)) for model in fits.values())] for term in pooled.coefficients
    ]
    lines.append(["RMSE on all birds", *(number(judge.errors_of(model).rmse) for model in fits.values())])
    return (
        f"Body mass in grams: four federated fits, the fit to the pooled rows, and each island alone.\n\n"
        f"{TextTable(['term', *fits], lines).as_text()}\n\n"
        "With one fixed step and 20 local epochs, each island drifts toward its own fit, and FedAvg ends far from the\n"
        "pooled one. FedProx, with μ = 10, holds the islands back. FedAvg with --lr auto, the default, nears the\n"
        "pooled fit. Exact gives the very same, with standard errors."
    )


def _study(out: Path) -> str:
    islands = write_islands(out / "sites")
    study = read_study(STUDY)
    write_atomically(out / "study.toml", STUDY.read_bytes())
    say(f"Three islands run the study in {out / 'study.toml'}. Each starts one process, and sends only masked sums.")
    with _careful(out, set()) as how:
        outcome = launch_study(islands, study, how)
    if error := outcome.error():
        raise error
    return f"{study_text(outcome.results)}\n\nThe same tables are in {out / 'tables.docx'}, .tex and .html."


def _vertical(out: Path) -> str:
    birds = penguins()
    order = generator(0, "demo").permutation(344)
    say("A station knows the birds' mass and sex, and a lab their measurements. They share most of their ids.")
    parties = {
        "station": _write(
            out / "sites" / "station.csv", [birds[i] for i in sorted(order[:310])], ("id", "sex", TARGET)
        ),
        "lab": _write(out / "sites" / "lab.csv", [birds[i] for i in order[34:]], ("id", *FEATURES[:3])),
    }
    return summary_text(_federate(parties, make_job(target=TARGET, mode="vertical", id_column="id"), out))


def _transfer(out: Path) -> str:
    complete = [bird for bird in penguins() if "NA" not in bird.values()]
    birds = [complete[i] for i in generator(0, "demo").permutation(len(complete))]
    weighed = birds[:220]
    learner = birds[220 - OVERLAP :]
    labelled = learner[-OWN_LABELS:]
    unseen = learner[OVERLAP:-OWN_LABELS]
    say(
        f"A station has weighed 220 birds. A lab has other columns, {OWN_LABELS} weights, and {OVERLAP} "
        "birds in common with it."
    )
    columns = ("id", *FEATURES[:3], TARGET)
    parties = {
        "station": _write(out / "sites" / "station.csv", weighed, ("id", "species", "sex", TARGET)),
        "lab": _write(out / "sites" / "lab.csv", [b if b in labelled else b | {TARGET: ""} for b in learner], columns),
    }
    taught = _federate(parties, make_job(target=TARGET, mode="transfer", id_column="id", source="station"), out)
    alone, _ = pooled_fit({"lab": parties["lab"]}, make_job(target=TARGET, id_column="id"))
    table = Source({name: [bird[name] for bird in unseen] for name in columns}).read()
    errors = [
        predict(m, prediction.terms_of(m, table, stay_quiet), None) - table[TARGET].numbers for m in (taught, alone)
    ]
    with_source, without = (number(float(np.mean(each**2) ** 0.5), 4) for each in errors)
    return (
        f"{summary_text(taught)}\n\nRMSE on {len(unseen)} birds whose mass neither party had: {with_source} "
        f"with transfer, {without} for the lab alone."
    )
