"""report.html, for a study or for one analysis: one file with no script and nothing to fetch."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Self

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from silofit_common.figures import number
from silofit_common.names import joined_by_and
from silofit_common.results.flow import flow_table
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.provenance import provenance_in_words
from silofit_common.results.result import Result
from silofit_common.spec.options import WRITTEN
from silofit_common.spec.study import UNNAMED, Study
from silofit_common.text_table import TextTable
from silofit_server.federation.courier import Traffic
from silofit_server.report.charts import (
    effect_sizes,
    errors_by_site,
    loss_by_penalty,
    loss_by_round,
    residual_histogram,
)
from silofit_server.report.exhibits import each_once, exhibits_of
from silofit_server.report.flow_diagram import flow_diagram
from silofit_server.report.methods import methods
from silofit_server.report.model_tables import models_table
from silofit_server.report.paper import Exhibit
from silofit_server.report.sentences import facts, headline, lead
from silofit_server.report.shortfall import shortfalls
from silofit_server.report.tables import coefficient_table, section_tables, site_table

MOST_POINTS = 200
MOST_COMPARED_COLUMNS = 8


@dataclass(frozen=True)
class Run:
    """How an analysis went, which its result does not record."""

    history: Iterable[dict[str, Any]] = ()
    traffic: Traffic = field(default_factory=dict)
    unused: Collection[str] = ()  # the options that it did not read


class Page:
    """The labels are the study's present ones, so an amendment can change them after an analysis has finished.

    With `run`, the page of a single model shows how it was fitted, in place of a paper's table and methods.
    """

    def __init__(
        self, study: Study, results: Mapping[str, Result], failures: Mapping[str, Exception], run: Run | None = None
    ) -> None:
        self.study = study
        self.results = {
            name: each.model_copy(update={"labels": each.labels | study.labels}) for name, each in results.items()
        }
        self.failures = failures
        self.run = run
        models = results_of_kind(ModelFile, self.results)
        self.exhibits = each_once(exhibit for name, each in self.results.items() for exhibit in exhibits_of(each, name))
        if len(models) > 1:
            self.exhibits.append(Exhibit(models_table("The models side by side", models)))
        self.flow = flow_diagram(models)

    @classmethod
    def of(cls, result: Result, run: Run) -> Self:
        """Return the page of one analysis."""
        title = f"A model of {result.target}" if isinstance(result, ModelFile) else result.kind.capitalize()
        return cls(Study({}, title), {UNNAMED: result}, {}, run)

    @cached_property
    def paragraphs(self) -> list[str]:
        sources = provenance_in_words({name: each.provenance for name, each in self.results.items()})
        return [*methods(self.study, self.results, self.failures), *sources]

    def html(self, has_details: bool = True) -> bytes:
        """Return the page. Without details, it has only what goes into a paper."""
        detailed = self.results if has_details else {}
        models = results_of_kind(ModelFile, detailed)
        page = template("report").render(
            page=self,
            shortfalls=shortfalls(self.results),
            unprotected=next(filter(None, (each.lack_of_protection for each in self.results.values())), None),
            notes=_notes(detailed),
            failures=self.failures if has_details else {},
            models=models,
            fit=_parts_of_a_fit(next(iter(models.values())), self.run) if self.run and models else None,
        )
        return page.encode()


def template(name: str) -> Template:
    """Return the page or a part of it, which is compiled on first use."""
    return _environment().get_template(f"{name}.html.j2")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__ or "", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["commas"] = "{:,}".format
    for function in (headline, lead, facts, coefficient_table, section_tables, site_table):
        environment.globals[function.__name__] = function
    return environment


def _notes(results: Mapping[str, Result]) -> list[str]:
    """Return each note once, with the analyses that have it if there are several."""
    noted: dict[str, list[str]] = {}
    for name, result in results.items():
        for note in result.notes:
            noted.setdefault(note, []).append(name)
    return [f"{note} ({joined_by_and(names)})" if len(results) > 1 else note for note, names in noted.items()]


def _parts_of_a_fit(model: ModelFile, run: Run) -> dict[str, Any]:
    rounds = _Rounds.read(run.history, model.rounds)
    shown_elsewhere = set()
    for name, site in model.sites.items():
        if site.rows:
            shown_elsewhere |= {site.losses(name), site.fills(name, bool(model.imputation))}
    return {
        "model": model,
        "notes": [note for note in model.notes if note not in shown_elsewhere],
        "rounds": rounds,
        "loss": loss_by_round(rounds.losses, rounds.train_losses) if rounds.has_a_course else None,
        "path": loss_by_penalty(model.validation) if model.validation else None,
        "effects": effect_sizes(model),
        "site_errors": errors_by_site(model),
        "residuals": residual_histogram(model.residuals) if model.residuals else None,
        "means": _means_by_site(model),
        "flow": flow_table(model),
        "traffic": _traffic_tables(model, run.traffic) if run.traffic else [],
        "job": _job_file(model, run.unused),
    }


@dataclass
class _Rounds:
    """Who trained in which round and the loss after it, thinned to a fixed size however long the run was."""

    per_cell: int
    losses: list[tuple[int, float]] = field(default_factory=list)
    cells: dict[str, dict[int, int]] = field(default_factory=dict)  # site -> cell -> rounds taken part in
    train_losses: list[tuple[int, float]] = field(default_factory=list)  # of the rounds that have no pooled loss
    left_out: dict[tuple[str, str], int] = field(default_factory=dict)  # site and cause -> rounds

    @classmethod
    def read(cls, history: Iterable[dict[str, Any]], rounds: int) -> Self:
        made = cls(math.ceil(max(rounds, 1) / MOST_POINTS))
        drawn = set()  # the cells that have a pooled loss
        for entry in history:
            cell, offset = divmod(entry["round"] - 1, made.per_cell)
            if entry["loss"] is not None and (cell not in drawn or entry["round"] == rounds):
                drawn.add(cell)
                made.losses.append((entry["round"], entry["loss"]))
            elif offset == 0 and "train_loss" in entry:
                made.train_losses.append((entry["round"], entry["train_loss"]))
            for site in entry["sites"]:
                taken = made.cells.setdefault(site, {})
                taken[cell] = taken.get(cell, 0) + 1
            for absence in entry.get("left_out", {}).items():
                made.left_out[absence] = made.left_out.get(absence, 0) + 1
        return made

    @property
    def has_a_course(self) -> bool:
        return bool(self.losses) and len(self.losses) + len(self.train_losses) > 1

    def strip(self, site: str) -> str:
        """Return an SVG path with a bar for each cell, as tall as the share of its rounds that the site was in."""
        return "".join(
            f"M{cell} 1h1v-{taken / self.per_cell:.2g}h-1z" for cell, taken in self.cells.get(site, {}).items()
        )


def _means_by_site(model: ModelFile) -> tuple[TextTable, list[list[str]]]:
    """Return the sites' means in the columns where they differ most, and a colour for each cell.

    The colour shows how far that mean lies from the pooled one.
    """
    pooled = {model.target: (model.target_mean, model.target_sd or 1.0)}
    for name, term in model.terms.items():
        if term.level is None and term.sd and not term.built:
            pooled[name] = term.mean, term.sd
    shared = {name: site.means for name, site in model.sites.items() if site.means}
    gaps = {
        column: {site: (means.get(column, mean) - mean) / sd for site, means in shared.items()}
        for column, (mean, sd) in pooled.items()
    }
    columns = sorted(gaps, key=lambda name: (name != model.target, -sum(gap * gap for gap in gaps[name].values())))
    columns = columns[:MOST_COMPARED_COLUMNS]
    lines = [[site, *(number(means.get(column), 4) for column in columns)] for site, means in shared.items()]
    return TextTable(["site", *columns], lines), [[_shade(gaps[column][site]) for column in columns] for site in shared]


def _shade(gap: float) -> str:
    return f"rgba({'226,110,30' if gap > 0 else '31,102,176'},{round(min(abs(gap), 1.5) / 3, 2)})"


def _traffic_tables(model: ModelFile, traffic: Traffic) -> list[TextTable]:
    """Return what left the sites, by its kind and by site."""
    by_kind = defaultdict(list)
    for sent in traffic.values():
        for kind, counts in sent.items():
            by_kind[kind].append(counts)

    def totals(counts: Iterable[tuple[int, int]]) -> list[str]:
        return [f"{sum(column):,}" for column in zip(*counts, strict=True)]

    kinds = [[kind, f"{len(counts):,}", *totals(counts)] for kind, counts in by_kind.items()]
    sites = [[site, *totals(traffic[site].values())] for site in model.sites if traffic.get(site)]
    return [
        TextTable(["what was sent", "sites", "answers", "bytes"], kinds),
        TextTable(["site", "answers", "bytes"], sites),
    ]


def _job_file(model: ModelFile, unused: Collection[str]) -> str:
    """Return the options that the job read as TOML, with the defaults, so that it repeats the run if they change."""
    left_out = {*unused, "target"} if model.options.formula else unused
    kept = {name: model.job[name] for name in WRITTEN if model.job.get(name) not in (None, []) and name not in left_out}
    return tomli_w.dumps({name.replace("_", "-"): value for name, value in kept.items()})
