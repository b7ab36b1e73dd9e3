"""`silofit client`"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.launch import process
from silofit_common.console import begin_log, say
from silofit_common.errors import InputError
from silofit_common.names import site_name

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
    process.skip_unused_imports()
    from silofit.deploy.custodian import open_site
    from silofit.deploy.starting import await_readiness, warn_of_expiry
    from silofit_client.runtime.connection import dial_for
    from silofit_client.runtime.serving import serve_one_run
    from silofit_client.settings import SiteSettings, memory_of

    process.settle_arrow()
    kit = shared.kit_from(options["kit"], options["insecure"], "site")
    patience = {"wait": options["wait"], "keepalive": options["keepalive"], "stays": options["keep_serving"]}
    dial = dial_for("", kit, address, options["proxy"], **patience)
    own = {"data": file, "reading": shared.reading_from(options), "memory": memory_of(options["memory"])}
    settings = SiteSettings.model_validate(options | own)
    gate = open_site(settings)
    site = gate.site
    if options["name"] and site_name(options["name"]) != site.name:
        raise InputError(f"A site's name is its certificate's, which is '{site.name}'. Leave out --name.")
    if file and site.predictions and site.predictions.resolve() == file.resolve():
        raise InputError("--predictions would replace the site's own table. Choose another file.")
    office = open_site(settings)
    site.stays = office.site.stays = options["keep_serving"]
    if site.stays and process.is_command:
        begin_log()
    if kit:
        warn_of_expiry(kit)
    office.site.room = site.room
    await_readiness(gate, options["study"])
    if site.stays:
        site.let_go_if_large()
    dial = replace(dial, name=site.name)
    while True:
        site.finished = None
        finished = serve_one_run(gate, dial, say, office=office)
        message = finished.message.replace("\n", "\n  ")
        say(f"error: The run failed. {message}" if finished.status else "The run has finished.")
        if not options["keep_serving"]:
            return finished.status
        dial = replace(dial, wait=0)
        time.sleep(PAUSE_AFTER_FAILURE if finished.status else 0)
