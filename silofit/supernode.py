"""The ClientApp for a SuperNode. Its --node-config names the table, the kit and any approved study.

A node that has only a partition id, as on Flower's simulation engine, makes up its table.
"""

from functools import cache, lru_cache

from flwr.app import Context

from silofit.compare import generate
from silofit.compare.shards import Shards, site_label
from silofit.deploy.custodian import open_site
from silofit_client.app import client_app
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_client.settings import SiteSettings
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.console import stay_quiet
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CLASSES, MAX_SITES

MOST_FEATURES = 1000


def _gate_of(context: Context) -> Gate:
    node = context.node_config
    if "data" in node or "database" in node or "partition-id" not in node:
        return _gate_of_a_table(tuple(node.items()))
    run = context.run_config
    recipe = (
        str(run["synthetic"]),
        int(run["seed"]),
        int(node["num-partitions"]),
        int(run["features"]),
        int(run["classes"]),
    )
    return _gate_of_a_shard(recipe, int(node["partition-id"]))


@cache
def _gate_of_a_table(config: tuple[tuple[str, object], ...]) -> Gate:
    return open_site(SiteSettings.from_node_config(dict(config)))


@cache
def _gate_of_a_shard(recipe: tuple[str, int, int, int, int], place: int) -> Gate:
    """Nobody is in a generated table, so its policy refuses nothing."""
    tables = _shards(*recipe).tables
    site = Site(name=site_label(place, len(tables)), source=Source(tables[place]), announce=stay_quiet)
    return Gate(site=site, policy=Policy.unrestricted())


@lru_cache(maxsize=1)
def _shards(spreads: str, seed: int, sites: int, features: int, classes: int) -> Shards:
    if not (0 < sites <= MAX_SITES and 0 < features <= MOST_FEATURES and 0 <= classes <= MAX_CLASSES):
        raise InputError(f"Shards may have {MAX_SITES:,} sites, {MOST_FEATURES:,} features and {MAX_CLASSES} classes.")
    return generate.synthetic(*generate.parse_alpha_beta(spreads), seed, sites, features, classes=classes or None)


app = client_app(_gate_of)
