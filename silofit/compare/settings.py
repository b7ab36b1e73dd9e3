"""The settings of a comparison: every combination of the listed options."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silofit.launch.order import SiteCode
from silofit_common.errors import InputError
from silofit_common.files import read_toml
from silofit_common.names import as_number
from silofit_common.spec.job import Job, make_job
from silofit_common.spec.strategies import is_own
from silofit_server.rounds.own import own_strategy

# The options that take lists, with their short names in a label.
LISTED = {
    "strategy": "", "loss": "", "fraction": "C=", "local_epochs": "E=", "batch_size": "B=", "mu": "μ=", "lr": "η=",
    "rounds": "T=", "delta": "δ=", "l1": "l1=", "l2": "l2=", "scaling": "", "server_lr": "server η=", "momentum": "β=",
    "aggregate": "", "sampling": "", "local": "", "availability": "availability=", "stragglers": "stragglers=",
}  # fmt: skip
# Those that make a method, which is a line in a figure. The others are its conditions, and each setting has a panel.
OF_A_METHOD = ("mu", "lr", "server_lr", "momentum", "aggregate", "sampling", "local")
NO_RULE = "none"  # in a list for --local
OBJECTIVE = ("loss", "delta", "l1", "l2", "scaling")
MOST_SETTINGS = 500


@dataclass(frozen=True, kw_only=True)
class Setting:
    label: str
    objective: str  # the part of the label that the pooled fit depends on
    job: Job
    stragglers: float
    method: str
    conditions: tuple[str, ...]


def settings_from(config: Path | None, options: Mapping[str, Any], stragglers: str) -> list[Setting]:
    given = (read_toml(config) if config else {}) | dict(options) | {"stragglers": stragglers}
    lists = {
        n: given[n] if isinstance(given[n], list) else [v.strip() for v in str(given[n]).split(",")]
        for n in LISTED
        if n in given
    }
    fixed = {name: value for name, value in given.items() if name not in LISTED}
    settings = dict[str, Setting]()
    for values in itertools.product(*lists.values()):
        setting = _setting(fixed, dict(zip(lists, values, strict=True)), {n for n in lists if len(lists[n]) > 1})
        settings[setting.label] = setting
        if len(settings) > MOST_SETTINGS:
            raise InputError(f"The lists make more than the limit of {MOST_SETTINGS} settings.")
    return list(settings.values())


def _setting(fixed: dict[str, Any], chosen: dict[str, Any], varied: set[str]) -> Setting:
    """Return one setting. An option that its strategy does not read is dropped, so that it makes no copies."""
    if (share := as_number(str(chosen["stragglers"]))) is None or not 0 <= share < 1:
        raise InputError("--stragglers takes shares from 0 to below 1, such as 0,0.5,0.9.")
    if chosen.get("local") == NO_RULE:
        del chosen["local"]
    fixed = {"strategy": "fedavg"} | fixed  # for a formula too, since this compares training by rounds
    plain = make_job(None, **fixed | {name: chosen[name] for name in chosen.keys() - {"stragglers", "aggregate"}})
    SiteCode.of([plain])  # a fault in the user's code shows before any run
    if is_own(strategy := plain.options.strategy):
        own_strategy(strategy)
    if plain.analysis.joined:
        raise InputError("compare is for horizontal runs.")
    if plain.analysis.noise:
        raise InputError("compare takes no --epsilon, since it follows the exact loss. Use `silofit fit` for each ε.")
    unused = set(plain.unused) - {"scaling"}
    if "local_epochs" in unused:
        unused.add("stragglers")
    elif share and plain.options.local_epochs < 2:
        raise InputError(
            "A straggler finishes only some of its epochs, so --stragglers needs --local-epochs 2 or more."
        )
    chosen = {name: value for name, value in chosen.items() if name not in unused}
    parts = {name: f"{LISTED[name]}{value}" for name, value in chosen.items() if name in varied - {"strategy"}}
    if "local" in chosen:
        parts["local"] = str(chosen["local"]).rpartition(":")[2]
    strategy = strategy.rpartition(":")[2]
    return Setting(
        label=" ".join([strategy, *parts.values()]),
        method=" ".join([strategy, *(part for name, part in parts.items() if name in OF_A_METHOD)]),
        conditions=tuple(part for name, part in parts.items() if name not in OF_A_METHOD),
        objective="".join(f" {part}" for name, part in parts.items() if name in OBJECTIVE),
        stragglers=share if chosen.pop("stragglers", None) else 0.0,
        job=make_job(None, **fixed | chosen),
    )
