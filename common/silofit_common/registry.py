"""Kinds by name, for the seams that code outside the packages may extend."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TypeVar

Kind = TypeVar("Kind")


class Registry(Mapping[str, Kind]):
    """Our own kinds are given as MODULE:NAME and imported on first use, so that `--help` can list them quickly."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._kinds: dict[str, Kind | str] = dict(paths)

    def register(self, name: str, kind: Kind) -> None:
        if name in self._kinds:
            raise ValueError(f"The name '{name}' is taken.")
        self._kinds[name] = kind

    def __getitem__(self, name: str) -> Kind:
        if not isinstance(kind := self._kinds[name], str):
            return kind
        found: Kind = resolve_name(kind)
        self._kinds[name] = found
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._kinds

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)
