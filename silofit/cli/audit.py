"""The commands that show what a site has given out: `audit` and `budget`."""

from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit_common.console import printable, say
from silofit_common.errors import InputError
from silofit_common.names import listing


@click.command(short_help="Set what a site sent against what it approved.")
@shared.kit_option
@shared.site_policy_option
@click.option("--audit", "log", type=shared.PATH, metavar="FILE", help="The log, if it is not beside the policy.")
def audit(kit: Path | None, policy: Path | None, log: Path | None) -> None:
    """Show when each analysis ran, under which approval, what was sent and what was refused. Verify the hash chain."""
    from silofit.deploy.auditing import audit_lines, chain_in_words
    from silofit.deploy.studies import Studies
    from silofit_client.gate.chain import AUDIT_FILE, verify

    home = log.parent if log and not (kit or policy) else shared.home_of(kit, policy)
    if log and not log.is_file():
        raise InputError(f"There is no file {log}.")
    log = log or home / AUDIT_FILE
    chain = verify(log) if log.exists() else None
    lines = audit_lines(log, Studies(home), chain) if chain else []
    click.echo(printable("\n".join(lines) or "This site has answered nothing yet."))
    if chain and chain.breaks:
        raise InputError(
            f"The hash chain of {log} breaks at line {listing(map(str, chain.breaks))}. There, or just before, a line "
            "has been changed, added or removed. Compare it with a backup."
        )
    if chain and chain.lines:
        say(chain_in_words(chain))


@click.command(short_help="Show a site's spent privacy budget, or what an ε would buy.")
@click.option("--policy", type=shared.PATH, metavar="TOML", help="Show what this site has spent, and on what.")
@click.option("--epsilon", type=click.FloatRange(1e-3, 100), metavar="E", help="Estimate the accuracy at this ε.")
@click.option(
    "--dp-delta",
    type=click.FloatRange(1e-15, 0.01),
    default=1e-6,
    show_default=True,
    metavar="D",
    help="The δ of the guarantee.",
)
@click.option("--rows", type=click.IntRange(1), metavar="N", help="The rows at all the sites together.")
@click.option("--terms", type=click.IntRange(1), default=10, show_default=True, metavar="P", help="The model's terms.")
@click.option("--sites", type=click.IntRange(1), default=1, metavar="K", help="How many sites take part.")
@click.option(
    "--honest-sites",
    type=click.IntRange(1),
    metavar="H",
    help="How many of them are trusted to add their share of the noise. Without masking, 1.",
)
def budget(policy: Path | None, epsilon: float | None, dp_delta: float, rows: int | None, **options: Any) -> None:
    """Show what a site has spent of its privacy budget, or estimate the accuracy at an ε. This spends nothing."""
    from silofit.deploy.spending import forecast_text, spending_text
    from silofit_client.gate.policy import Policy

    if (epsilon is None) != (rows is None) or not (policy or epsilon):
        raise InputError("Give --policy FILE for what is spent, or --epsilon and --rows for an estimate.")
    if policy:
        click.echo(printable(spending_text(Policy.load(policy))))
    if epsilon and rows:
        dilution = max(options["sites"] / (options["honest_sites"] or options["sites"]), 1.0)
        click.echo(forecast_text(epsilon, dp_delta, rows, options["terms"], dilution))
