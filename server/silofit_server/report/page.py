"""report.html: one file with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from silofit_common.results.flow import flow_table
from silofit_common.results.model import ModelFile
from silofit_common.results.record import TextTable
from silofit_common.spec.options import WRITTEN
from silofit_server.federation.courier import Traffic
from silofit_server.report.charts import (
    effect_sizes,
    errors_by_site,
    loss_by_penalty,
    loss_by_round,
    residual_histogram,
)
from silofit_server.report.differences import differences
from silofit_server.report.exhibits import findings_of
from silofit_server.report.figures import figures_of
from silofit_server.report.flow_diagram import flow_diagram
from silofit_server.report.participation import Rounds
from silofit_server.report.sentences import facts, headline, lead
from silofit_server.report.shortfall import shortfall
from silofit_server.report.tables import coefficient_table, section_tables, site_table


def job_file(model: ModelFile, unused: Collection[str]) -> str:
    """The options that the job read, as TOML. The defaults are there too, so that it repeats the run if they change."""
    left_out = {*unused, "target"} if model.options.formula else unused
    kept = {name: model.job[name] for name in WRITTEN if model.job.get(name) not in (None, []) and name not in left_out}
    return tomli_w.dumps({name.replace("_", "-"): value for name, value in kept.items()})


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__ or "", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["commas"] = "{:,}".format
    for function in (headline, lead, facts, coefficient_table, section_tables, site_table):
        environment.globals[function.__name__] = function
    return environment


def template(name: str) -> Template:
    return _environment().get_template(name)


def render(
    model: ModelFile,
    history: Iterable[dict[str, Any]],
    traffic: Traffic,
    unused: Collection[str] = (),
    figures: Mapping[str, str] | None = None,
) -> str:
    rounds = Rounds.read(history, model.rounds)
    shown_elsewhere = set()
    for name, site in model.sites.items():
        if site.rows:
            shown_elsewhere |= {site.losses(name), site.fills(name, bool(model.imputation))}
    return template("report.html.j2").render(
        model=model,
        shortfall=shortfall(model),
        notes=[note for note in model.notes if note not in shown_elsewhere],
        rounds=rounds,
        loss=loss_by_round(rounds.losses) if len(rounds.losses) > 1 else None,
        path=loss_by_penalty(model.validation) if model.validation else None,
        effects=effect_sizes(model),
        site_errors=errors_by_site(model),
        residuals=residual_histogram(model.residuals) if model.residuals else None,
        differences=differences(model),
        figures=figures_of(model) if figures is None else figures,
        findings=findings_of(model),
        flow=flow_table(model),
        diagram=flow_diagram({"": model}),
        traffic=_traffic_tables(model, traffic) if traffic else [],
        job=job_file(model, unused),
    )


def _traffic_tables(model: ModelFile, traffic: Traffic) -> list[TextTable]:
    """What left the sites, by its kind and by site."""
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
