"""Options of the commands that connect to another machine, or that stand for a site."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from silofit.cli import options as shared
from silofit_common.errors import InputError
from silofit_common.wire.transport import KEEPALIVE

if TYPE_CHECKING:
    from silofit_common.crypto.kit import Kit, Role

kit_option = click.option("--kit", type=shared.PATH, metavar="DIR", help="The kit from `silofit provision`.")


server_option = click.option("--server", "address", metavar="HOST:PORT", help="The server to dial. Default: the kit's.")


proxy_option = click.option(
    "--proxy", envvar="SILOFIT_PROXY", metavar="URL", help="Dial through this HTTP proxy. Or set SILOFIT_PROXY."
)


insecure_option = click.option(
    "--insecure", is_flag=True, help="Plain text, with no proof of who is who. For trials only."
)


site_policy_option = click.option(
    "--policy", type=shared.PATH, metavar="TOML", help="The site's rules. Default: the kit's policy.toml."
)


wait_option = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the other side. 0 is forever.",
)


keepalive_option = click.option(
    "--keepalive",
    type=click.FloatRange(0.1, 3600),
    default=KEEPALIVE,
    show_default=True,
    metavar="SECONDS",
    help="Ping a silent peer this often.",
)


def table_options(command: shared.Command) -> shared.Command:
    options: list[Callable[[shared.Command], shared.Command]] = [
        click.argument("file", type=shared.PATH, required=False),
        click.option(
            "--database", metavar="URI", help="In place of FILE: sqlite:///PATH or postgresql://USER@HOST/NAME."
        ),
        click.option("--query", metavar="SQL", help="What to read from it. End it with ORDER BY."),
        click.option(
            "--memory",
            metavar="SIZE",
            help="Such as 400MB. A larger table is read in parts. Default: half of what is free.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def kit_from(folder: Path | None, insecure: bool, *roles: "Role") -> "Kit | None":
    from silofit_common.crypto.kit import Kit

    if (folder is None) != insecure:
        raise InputError("Give either --kit DIR, from `silofit provision`, or --insecure for plain text.")
    return Kit.load(folder, *roles) if folder else None


def home_of(kit: Path | None, policy: Path | None) -> Path:
    """Return the folder of a site's policy, which also holds its approvals and its audit log."""
    home = policy.parent if policy else kit
    if home is None:
        raise InputError("Give the site's --kit, or its --policy.")
    if not home.is_dir():
        raise InputError(f"There is no folder {home}.")
    return home
