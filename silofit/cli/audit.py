"""`silofit audit`"""

from pathlib import Path

import click

from silofit.cli import options as shared
from silofit.cli.connecting import home_of, kit_option, site_policy_option
from silofit_common.console import printable


@click.command(short_help="Set what a site sent against what it approved.")
@kit_option
@site_policy_option
@click.option("--audit", "log", type=shared.PATH, metavar="FILE", help="The log, if it is not beside the policy.")
def audit(kit: Path | None, policy: Path | None, log: Path | None) -> None:
    """Show a line for each analysis: when it ran, under which approval, what was sent, and what was refused."""
    from silofit.deploy.auditing import audit_lines
    from silofit.deploy.studies import Studies
    from silofit_client.settings import AUDIT_FILE

    home = log.parent if log and not (kit or policy) else home_of(kit, policy)
    lines = audit_lines(log or home / AUDIT_FILE, Studies(home)) if log or (home / AUDIT_FILE).exists() else []
    click.echo(printable("\n".join(lines) or "This site has answered nothing yet."))
