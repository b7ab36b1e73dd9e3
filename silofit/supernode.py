"""The ClientApp for a SuperNode, whose --node-config names the table, the kit and any approved study."""

from functools import cache

from silofit.deploy.custodian import open_site
from silofit_client.app import client_app
from silofit_client.gate.gate import Gate
from silofit_client.settings import SiteSettings


@cache
def _gate(config: tuple[tuple[str, object], ...]) -> Gate:
    return open_site(SiteSettings.from_node_config(dict(config)))


app = client_app(lambda context: _gate(tuple(context.node_config.items())))
