"""`silofit client`"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.launch import process
from silofit_common.console import say
from silofit_common.errors import InputError
from silofit_common.names import counted, site_name

PAUSE_AFTER_FAILURE = 5.0  # a run that has turned this site away may still be going on


@click.command(short_help="Serve one site's table to a run.")
@shared.table_options
@shared.server_option
@shared.proxy_option
@shared.kit_option
@shared.insecure_option
@click.option("--name", help="The site's name, with --insecure. Default: the file's stem.")
@shared.site_policy_option
@click.option("--study", type=shared.PATH, metavar="TOML", help="Approve this study or job, and refuse any other.")
@click.option(
    "--audit", type=shared.PATH, metavar="FILE", help="The audit log. Default: audit.jsonl, beside the policy."
)
@shared.out_option(required=False, text="A folder that receives the models and reports.")
@shared.overwrite_option
@click.option("--predictions", type=shared.PATH, metavar="CSV", help="In joint scoring, the file for the predictions.")
@click.option("--keep-serving", is_flag=True, help="Serve study after study, and read FILE anew for each.")
@click.option(
    "--na", multiple=True, metavar="COLUMN=VALUE", help="A code that means missing in that column here. Repeatable."
)
@click.option(
    "--backend", type=click.Choice(["auto", "numpy", "numba", "torch"]), default="auto", help="Overrides the job's."
)
@click.option("--local", metavar="FILE.py:NAME", help="Train by this rule of your own, in place of mini-batch descent.")
@click.option("--device", default="cpu", show_default=True, help="For the torch backend, such as cuda.")
@shared.wait_option
@shared.keepalive_option
@shared.recode_option
@shared.read_options
def client(file: Path | None, address: str | None, **options: Any) -> int:
    """Join a run as one site. The exit status is the run's."""
    from silofit.deploy.custodian import open_site
    from silofit_client.runtime.connection import dial_for
    from silofit_client.runtime.serving import serve_one_run
    from silofit_client.settings import SiteSettings, memory_of
    from silofit_common.design.selection import Cleaning
    from silofit_common.fields import by_column
    from silofit_common.results.studies import read_study
    from silofit_common.statistics.request import local_faults

    if process.is_command:
        process.settle_arrow()
    kit = shared.kit_from(options["kit"], options["insecure"], "site")
    patience = {"wait": options["wait"], "keepalive": options["keepalive"], "stays": options["keep_serving"]}
    dial = dial_for("", kit, address, options["proxy"], **patience)
    own = {"data": file, "reading": shared.reading_from(options), "memory": memory_of(options["memory"])}
    gate = open_site(SiteSettings.model_validate(options | own))
    site = gate.site
    if options["name"] and site_name(options["name"]) != site.name:
        raise InputError(f"A site's name is its certificate's, which is '{site.name}'. Leave out --name.")
    if file and site.predictions and site.predictions.resolve() == file.resolve():
        raise InputError("--predictions would replace the site's own table. Choose another file.")
    for column, codes in by_column(site.na).items():
        cells = sum(int(site.head()[column].holding(code).sum()) for code in codes)
        say(
            f"--na matches {counted(cells, 'cell')} of column "
            f"'{site.head()[column].name}'{' at its start' * site.is_large}."
        )
    site.source.clean(site.head(), Cleaning(), site.na)
    for doubt in gate.policy.doubts(site.head()):  # a file that cannot be read fails here, not after the wait
        say(doubt)
    approved = read_study(options["study"]).analyses.values() if options["study"] else ()
    if gate.policy.max_epsilon is not None or any(job.analysis.noise for job in approved):
        with local_faults(site.head().origin):  # now, since a fault in a run would be an answer without noise
            site.check_nothing_is_guessed(site.head().names)
    if gate.policy.guards and gate.policy.ledger:
        with gate.ledger.transaction():
            pass  # one that cannot be used fails here too
    gate.private.budget.entries()
    if gate.audit:
        gate.audit.parent.mkdir(parents=True, exist_ok=True)
        gate.audit.touch(0o600)
    dial = replace(dial, name=site.name)
    site.stays = options["keep_serving"]
    while True:
        site.finished = None
        finished = serve_one_run(gate, dial, say)
        say(f"error: The run failed. {finished.message}" if finished.status else "The run has finished.")
        if not options["keep_serving"]:
            return finished.status
        dial = replace(dial, wait=0)
        time.sleep(PAUSE_AFTER_FAILURE if finished.status else 0)
