"""A site's settings, which never come from the server. `silofit client`, a SuperNode and a local run all use these."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ByteSize, ConfigDict, SecretStr, TypeAdapter, ValidationError

from silofit_client.gate.chain import AUDIT_FILE
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.database import ORIGIN, Database
from silofit_client.tables.options import REPEATABLE, ReadOptions
from silofit_client.tables.reading import Source
from silofit_common.console import say, stay_quiet
from silofit_common.crypto.keys import derive
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError, first_problem
from silofit_common.names import site_name
from silofit_common.outside import load_rule


class SiteSettings(BaseModel):
    """The fields are the options of `silofit client`. Others are ignored: a SuperNode may serve other apps too."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    data: Path | None = None
    database: SecretStr | None = None
    query: str | None = None
    memory: ByteSize | None = None
    reading: ReadOptions = ReadOptions()
    name: str | None = None
    kit: Path | None = None
    policy: Path | None = None
    study: Path | None = None
    na: tuple[str, ...] = ()
    audit: Path | None = None
    out: Path | None = None
    overwrite: bool = False
    predictions: Path | None = None
    backend: str = "auto"
    device: str = "cpu"
    log: Path | None = None  # takes the details of faults, instead of the console
    local: str | None = None  # FILE.py:NAME of the site's own training rule
    is_simulated: bool = False  # one user runs the server and every site, with kits that last for one run

    @classmethod
    def from_node_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a SuperNode's --node-config, which is flat and separates repeated values with |."""
        if "data" not in config and "database" not in config:
            raise InputError("The SuperNode has no table. Start it with --node-config 'data=\"FILE\"'.")
        given = {_FIELDS.get(name, name.replace("-", "_")): value for name, value in config.items() if value != ""}
        given |= {name: list(filter(None, str(given[name]).split("|"))) for name in _REPEATED if name in given}
        reading = {field.name: given[field.name] for field in fields(ReadOptions) if field.name in given}
        try:
            return cls.model_validate(given | {"reading": reading})
        except ValidationError as error:
            raise InputError(f"--node-config: {first_problem(error)}.") from None

    def node_config(self) -> dict[str, str]:
        given = self.model_dump(exclude={"reading"}, exclude_defaults=True) | asdict(self.reading)
        return {name: "|".join(value) if name in _REPEATED else str(value) for name, value in given.items() if value}

    @property
    def home(self) -> Path | None:
        """The folder of the policy. The ledger, the approvals and the audit log are kept there too."""
        return self.policy.parent if self.policy else self.kit

    def open(self) -> Gate:
        """Make the site and its gate, which has no custodian yet."""
        kit = Kit.load(self.kit, "site") if self.kit else None
        source = source_of(
            self.data, self.database.get_secret_value() if self.database else None, self.query, self.reading
        )
        if source.stem is None and not (kit or self.name):
            raise InputError("With --database and no kit, give the site a --name.")
        site = Site(
            name=kit.name if kit else site_name(self.name or str(source.stem)),
            source=source,
            memory_limit=self.memory,
            kit=kit,
            # A resumed local run has new kits, so they cannot key its fingerprints.
            digest_key=fingerprint_key(kit.key_pem) if kit and not self.is_simulated else b"",
            announce=stay_quiet if self.is_simulated else say,
            reports=self.out or (self.home and self.home / "reports"),
            rule=load_rule(self.local) if self.local else None,
            backend=None if self.backend == "auto" else self.backend,
            **self.model_dump(include={"na", "out", "overwrite", "predictions", "device"}),
        )
        return Gate(
            site=site,
            policy=Policy.of_site(self.policy, self.kit),
            audit=self.audit or (self.home / AUDIT_FILE if self.home and not self.is_simulated else None),
            kit=None if self.is_simulated else self.kit,
            account=site.name if self.is_simulated else "",
            complain=partial(_append_line, self.log) if self.log else say,
        )


def fingerprint_key(key_pem: bytes) -> bytes:
    return derive(key_pem, "fingerprint")


def source_of(file: Path | None, database: str | None, query: str | None, reading: ReadOptions) -> Source:
    if (file is None) == (database is None) or (database is None) != (query is None):
        raise InputError("Give either a FILE, or --database with --query.")
    return Source(file, reading) if file else Source(Database(str(database), str(query)), reading, ORIGIN)


def memory_of(text: str | None) -> int | None:
    try:
        size = None if text is None else int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size is not None and size < LEAST_MEMORY:
        raise InputError(f"--memory takes a size such as 400MB or 8GB, of {LEAST_MEMORY // 10**6}MB at least.")
    return size


LEAST_MEMORY = 50 * 10**6
_FIELDS = {"missing-marker": "missing_markers"}
_REPEATED = ("na", *REPEATABLE)


def _append_line(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")
