"""`silofit budget`"""

from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit_common.console import printable
from silofit_common.errors import InputError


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
