"""Kinds by name, for the seams that code outside the packages may extend."""

from collections import UserDict
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, TypeVar

Kind = TypeVar("Kind")


class Registry(UserDict[str, Kind]):
    """Our own kinds are given as MODULE:NAME and imported on first use, so that `--help` can list them quickly."""

    def __init__(self, paths: Mapping[str, Any]) -> None:
        super().__init__(paths)

    def register(self, name: str, kind: Kind) -> None:
        if name in self:
            raise ValueError(f"The name '{name}' is taken.")
        self[name] = kind

    def __getitem__(self, name: str) -> Kind:
        if isinstance(path := self.data[name], str):
            self[name] = resolve_name(path)
        return self.data[name]
