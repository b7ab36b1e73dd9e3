"""report.html: one file with no script and nothing to fetch."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from silofit_common.results.flow import flow_table
from silofit_common.results.model import ModelFile
from silofit_server.federation.courier import Traffic
from silofit_server.report import charts, wording
from silofit_server.report.figures import figures_of


def job_file(model: ModelFile, unused: Collection[str]) -> str:
    """The options that the job read, as TOML with the defaults, so that it repeats the run in later releases too."""
    return tomli_w.dumps(
        {
            name.replace("_", "-"): value
            for name, value in model.job.items()
            if value not in (None, []) and name not in unused and not (name == "target" and model.job.get("formula"))
        }
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__ or "", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"number": wording.number, "commas": "{:,}".format}
    return environment


def template(name: str) -> Template:
    return _environment().get_template(name)


def render(model: ModelFile, history: Iterable[dict[str, Any]], traffic: Traffic, unused: Collection[str] = ()) -> str:
    rounds = charts.Rounds.read(history, model.rounds)
    path = sorted((l1 or l2, loss) for l1, l2, loss in model.validation.path) if model.validation else []
    losses = {
        each
        for name, site in model.sites.items()
        if site.rows
        for each in (site.losses(name), site.fills(name, bool(model.imputation)))
    }  # these have a part of their own
    kinds: dict[str, list[int]] = {}
    for sent in traffic.values():
        for kind, (answers, size) in sent.items():
            kinds[kind] = [a + b for a, b in zip(kinds.get(kind, [0, 0, 0]), (1, answers, size), strict=True)]
    return template("report.html.j2").render(
        model=model,
        notes=[note for note in model.notes if note not in losses],
        wording=wording,
        rounds=rounds,
        loss=charts.line(rounds.losses) if len(rounds.losses) > 1 else None,
        path=charts.line(path, log_x=True) if path else None,
        effects=charts.effects(model),
        site_errors=charts.site_errors(model),
        differences=charts.differences(model),
        figures=figures_of(model),
        flow=flow_table(model),
        kinds=kinds,
        sent={
            site: [sum(each) for each in zip(*own.values(), strict=True)]
            for site in model.sites
            if (own := traffic.get(site))
        },
        job=job_file(model, unused),
    )
