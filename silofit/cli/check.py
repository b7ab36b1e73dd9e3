"""`silofit check`"""

import os
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.cli.options import (
    insecure_option,
    kit_from,
    kit_option,
    proxy_option,
    site_policy_option,
    table_options,
)
from silofit.launch.process import settle_arrow
from silofit_common.console import printable
from silofit_common.errors import InputError
from silofit_common.names import listing, site_name


@click.command(short_help="Show how a site's file is read, and test the connection.")
@table_options
@site_policy_option
@click.option(
    "--server",
    "address",
    is_flag=False,
    flag_value="",
    metavar="[HOST:PORT]",
    help="Test the connection to this server, or to the kit's. That needs no FILE.",
)
@proxy_option
@kit_option
@insecure_option
@click.option("--name", help="The site's name, with --insecure. Default: the file's stem.")
@click.option("--study", type=shared.PATH, metavar="TOML", help="Show all that this study would release.")
@click.option(
    "--sites", type=click.IntRange(1), metavar="K", help="How many sites the run will have. One site alone cannot mask."
)
@click.option("--extremes", is_flag=True, help="Show each number's true smallest and largest value.")
@shared.job_options
@shared.read_options
def check(file: Path | None, address: str | None, **options: Any) -> None:
    """Show how FILE is read. With a job, show what the policy refuses and what would leave the site. Sends no data."""
    from silofit.deploy.checking import describe_table
    from silofit.deploy.trial import TrialScreening
    from silofit_client.gate.policy import Policy
    from silofit_client.settings import fingerprint_key, memory_of, source_of
    from silofit_client.site import Site
    from silofit_client.tables.cures import cleaned
    from silofit_common.console import stay_quiet
    from silofit_common.crypto.kit import KEY_FILE
    from silofit_common.spec.job import make_job

    settle_arrow()
    if not (file or options["database"]) and (address is not None or options["kit"]):
        return _check_connection(address, options["name"] or "site", options)
    if options["study"] and options["config"]:
        raise InputError("Give --study or --config, not both.")
    options["config"] = options["config"] or options["study"]
    has_job = options["config"] or shared.given_job_options(options).keys() - {"na", "recode", "keep_case", "codes"}
    study = shared.study_from(options) if has_job else None
    job = (
        next(iter(study.analyses.values()))
        if study
        else make_job(None, target="any", **shared.given_job_options(options))
    )
    source = source_of(file, options["database"], options["query"], shared.reading_from(options))
    policy = Policy.of_site(options["policy"], options["kit"])
    memory = memory_of(options["memory"])
    home = options["kit"] or (options["policy"] and options["policy"].parent)
    # The ledger knows earlier rows by fingerprints that are keyed as the site's own are.
    key = fingerprint_key((home / KEY_FILE).read_bytes()) if home and os.access(home / KEY_FILE, os.R_OK) else b""
    table = (site := Site(name="", source=source, memory_limit=memory, digest_key=key, say=stay_quiet)).head()
    cleaning = job.analysis.cleaning
    parts = (cleaned(part, cleaning) for part in site.parts()) if site.is_large else None
    click.echo(printable(describe_table(cleaned(table, cleaning), policy, parts, options["extremes"])))
    if source.options.dictionary:
        for part in site.parts() if site.is_large else [table]:
            source.clean(part, cleaning)
        click.echo("\nThe file fits the dictionary.")
    kit = kit_from(options["kit"], options["insecure"], "site") if options["kit"] else None
    name = kit.name if kit else site_name(options["name"] or source.stem or "site")
    if address is not None:
        click.echo()
        _check_connection(address, name, options)
    if study:
        site.name = name
        text, failed = TrialScreening(site, policy, options["sites"]).study(study)
        click.echo(printable("\n" + text))
        if failed:
            raise InputError(f"This site would not serve {listing(map(repr, failed))}. The reasons are above.")
    return None


def _check_connection(address: str | None, name: str, options: dict[str, Any]) -> None:
    from silofit_client.runtime.connection import dial_for, probe
    from silofit_common.crypto.kit import role_of

    kit = kit_from(options["kit"], options["insecure"], "site", "analyst")
    dial = dial_for(kit.name if kit else site_name(name), kit, address, options["proxy"])
    probe(dial)
    way = f" through the proxy at {dial.proxy}" if dial.proxy else ""
    role = role_of(kit.certificate) if kit else "site"
    click.echo(
        printable(f"The server at {dial.address} is reachable{way}, and would admit this {role} as '{dial.name}'.")
    )
