"""Sites inside this process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from silofit.launch.order import SiteCode
from silofit.launch.process import settle_arrow
from silofit_client.app import client_app
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.console import stay_quiet
from silofit_common.outside import load_rule
from silofit_server.grids.base import NamedGrid
from silofit_server.grids.inline import InlineGrid


@contextmanager
def inline_grid(
    sources: Mapping[str, Source], policy: Policy, complaints: list[str], code: SiteCode
) -> Iterator[NamedGrid]:
    settle_arrow()
    rule = load_rule(code.rule) if code.rule else None
    gates = {
        name: Gate(
            site=Site(name=name, source=source, announce=stay_quiet, rule=rule),
            policy=policy,
            account=name,
            complain=complaints.append,
        )
        for name, source in sources.items()
    }
    yield InlineGrid(
        dict.fromkeys(gates, client_app(lambda context: gates[str(context.node_config["name"])], code.mods))
    )
