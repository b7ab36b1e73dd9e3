"""`silofit submit`, `silofit status` and `silofit withdraw`"""

from pathlib import Path
from textwrap import indent

import click

from silofit.cli import options as shared
from silofit.cli.showing import show_results
from silofit_common.console import one_line, printable, say
from silofit_common.errors import InputError

_kit_option = click.option(
    "--kit", type=shared.PATH, required=True, metavar="DIR", help="An analyst's kit, or the server's."
)


@click.command(short_help="Send a study to the consortium's server, and fetch its results.")
@click.argument("path", metavar="STUDY", type=shared.PATH)
@click.option("--kit", type=shared.PATH, required=True, metavar="DIR", help="An analyst's kit.")
@shared.out_option(required=False, text="The folder for the results.")
@click.option("--site", "sites", multiple=True, metavar="NAME", help="Default: every provisioned site. Repeatable.")
@click.option("--again", is_flag=True, help="Try a failed study again, or run a finished one as its next version.")
@click.option("--no-wait", is_flag=True, help="Return at once, with the study's id.")
@shared.server_option
@shared.proxy_option
def submit(
    path: Path,
    kit: Path,
    out: Path | None,
    sites: tuple[str, ...],
    again: bool,
    no_wait: bool,
    address: str | None,
    proxy: str | None,
) -> None:
    """Wait for the approvals and the run. Repeating the command picks the study up, or runs it on a new export."""
    from silofit.analyst import Analyst, error_of
    from silofit.study_files import read_study
    from silofit_common.results.loading import finished_results
    from silofit_common.results.provenance import provenance_in_words

    with Analyst(kit, address, proxy) as analyst:
        if no_wait:
            click.echo(analyst.send(path, sites, again=again).id)
            return
        if out is None:
            raise InputError("Give --out DIR, the folder for the results, or --no-wait.")
        ended = analyst.submit(path, out, sites, again)
    if ended.has_results:
        results = finished_results(out, read_study(path).analyses)
        show_results(results, out)
        for sentence in [
            *provenance_in_words({name: each.provenance for name, each in results.items()}),
            *analyst.doubts,
        ]:
            say(sentence)
    if error := error_of(ended):
        raise error


@click.command(short_help="Show who is connected, and each study's state.")
@_kit_option
@click.option("--json", "as_json", is_flag=True, help="For a program to read.")
@shared.server_option
@shared.proxy_option
def status(kit: Path, as_json: bool, address: str | None, proxy: str | None) -> None:
    """Ask the consortium's server."""
    from silofit.analyst import Analyst, state_in_words
    from silofit_common.text_table import TextTable

    with Analyst(kit, address, proxy) as analyst:
        found = analyst.status()
    if as_json:
        click.echo(found.model_dump_json(indent=1))
        return
    lines = [[site.name, "yes" if site.connected else "no"] for site in found.sites]
    click.echo(TextTable(["site", "connected"], lines).as_text(left=2))
    for each in found.studies:
        about = (
            f"{each.id}  {one_line(each.title)}, version {each.version}, from {each.analyst} on {each.submitted[:10]}"
        )
        click.echo(printable(f"\n{about}\n{indent(state_in_words(each), '  ')}"))
    if not found.studies:
        click.echo("\nNo study has been submitted.")
    for warning in found.warnings:
        click.echo(printable(f"\nWarning: {warning}"))


@click.command(short_help="Take back a study that you submitted, or as the coordinator any.")
@click.argument("study", metavar="ID")
@_kit_option
@shared.server_option
@shared.proxy_option
def withdraw(study: str, kit: Path, address: str | None, proxy: str | None) -> None:
    """It stops if it is running. Submitting it again lets it go on."""
    from silofit.analyst import Analyst

    with Analyst(kit, address, proxy) as analyst:
        analyst.withdraw(study)
    say(f"Study {study} is withdrawn.")
