"""The part of a standing server's grid that one study may use."""

from collections.abc import Callable, Collection

from silofit_server.grids.base import NamedGrid, PartOfAGrid


class WithdrawnError(Exception):
    """The analyst has withdrawn the study that is running."""


class RosterGrid(PartOfAGrid):
    def __init__(self, grid: NamedGrid, roster: Collection[str], is_withdrawn: Callable[[], bool]) -> None:
        super().__init__(grid)
        self._roster = roster
        self._is_withdrawn = is_withdrawn

    def connected(self) -> dict[str, int]:
        if self._is_withdrawn():
            raise WithdrawnError
        return {site: node for site, node in self._grid.connected().items() if site in self._roster}
