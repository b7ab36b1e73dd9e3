"""Sites inside this process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from flwr.serverapp import Grid

from silofit_client.app import client_app
from silofit_client.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_server.grids.inline import InlineGrid


@contextmanager
def inline_grid(sources: Mapping[str, Source], policy: Policy, complaints: list[str]) -> Iterator[Grid]:
    sites = {name: Site(name, source, policy, complain=complaints.append) for name, source in sources.items()}
    yield InlineGrid(dict.fromkeys(sites, client_app(lambda context: sites[str(context.node_config["name"])])))
