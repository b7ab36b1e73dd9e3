"""`silofit provision`"""

from collections.abc import Callable
from pathlib import Path

import click

from silofit.cli import options as shared
from silofit_common.console import say
from silofit_common.errors import InputError


def _names_option(name: str, text: str) -> Callable[[shared.Command], shared.Command]:
    """Return an option for which both `--add NAME` and `--add --site NAME` work."""
    return click.option(name, multiple=True, is_flag=False, flag_value="", metavar="[NAME]", help=text)


@click.command(short_help="Make, add, renew and revoke TLS kits.")
@shared.out_option(text="The federation's folder. With --request, the folder of the site's kit.")
@click.option(
    "--host", "hosts", multiple=True, metavar="HOST", help="A name or IP address that sites will dial. Repeatable."
)
@click.option("--site", "sites", multiple=True, metavar="NAME", help="A site. Repeatable.")
@click.option("--analyst", "analysts", multiple=True, metavar="NAME", help="Who may submit studies. Repeatable.")
@click.option("--port", type=click.IntRange(1, 65535), help="The port that kits dial. Default: 7443.")
@click.option(
    "--days", type=click.IntRange(1, 3650), default=365, show_default=True, help="How long a certificate lasts."
)
@_names_option("--add", "Add a site.")
@_names_option("--renew", "Renew a site's certificate. With no name, renew all, and the server's.")
@_names_option("--revoke", "Shut a site or an analyst out.")
@_names_option("--request", "At a site: make a key and a signing request.")
@click.option("--sign", multiple=True, type=shared.PATH, metavar="CSR", help="Sign a site's request.")
def provision(
    out: Path,
    hosts: tuple[str, ...],
    sites: tuple[str, ...],
    analysts: tuple[str, ...],
    port: int | None,
    days: int,
    sign: tuple[Path, ...],
    **actions: tuple[str, ...],
) -> None:
    """Write kits in DIR/server, DIR/sites/NAME and DIR/analysts/NAME, and their CA. A rerun replaces no key."""
    from silofit.deploy.authority import host_name
    from silofit.deploy.provisioning import Provisioner, kit_name, request_signature

    chosen = [action for action, values in actions.items() if values] + ["sign"] * bool(sign)
    if len(chosen) > 1:
        raise InputError(f"Give one of --{chosen[0]} and --{chosen[1]} at a time.")
    action = chosen[0] if chosen else "ensure"
    names = [kit_name(name) for name in dict.fromkeys((*filter(None, actions.get(action, ())), *sites))]
    if action == "ensure" and not hosts and not (out / "server").exists():
        raise InputError("Give --host, the name or address that the sites will dial, and a --site for each site.")
    analysts = tuple(map(kit_name, analysts))
    if (action in ("add", "revoke") and not (names or analysts)) or (action == "request" and len(names) != 1):
        raise InputError(f"--{action} needs a site's name.")
    if action == "request":
        return say(request_signature(out, names[0]))
    for host in hosts:
        host_name(host)
    provisioner = Provisioner(out, days, create=action == "ensure")
    renew_server = action == "renew" and not (names or analysts)
    if hosts or renew_server:
        say(provisioner.server(hosts, renew=renew_server))
    for each in sign or (list(provisioner.members()) if renew_server and not hosts else names):
        say(getattr(provisioner, action)(each))
    for name in analysts:
        step = getattr(provisioner, "ensure" if action == "sign" else action)
        say(step(name) if action in ("renew", "revoke") else step(name, is_analyst=True))
    provisioner.publish(hosts[0] if hosts else None, port)
    if port:
        say(f"The kits dial port {port}. If you handed a kit out earlier, send its owner that kit's new server.txt.")
    return None
