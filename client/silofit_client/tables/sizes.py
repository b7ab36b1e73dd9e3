"""Limits on how far a file may expand, checked before the memory is spent."""

from pathlib import Path

from silofit_common.errors import InputError
from silofit_common.limits import ALWAYS_ALLOWED_BYTES, ALWAYS_ALLOWED_CELLS, MAX_EXPANSION


def allowed_bytes(path: Path) -> int:
    return max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size)


def check_expansion(path: Path, size: int) -> None:
    if size > allowed_bytes(path):
        raise InputError(
            f"{path} expands past the limit, which is {MAX_EXPANSION} times a file's size or "
            f"{ALWAYS_ALLOWED_BYTES >> 20} MiB. If it really holds that much, save it uncompressed."
        )


def check_cells(path: Path, cells: int) -> None:
    if cells > max(ALWAYS_ALLOWED_CELLS, MAX_EXPANSION * path.stat().st_size // 8):
        raise InputError(
            f"{path} claims {cells:,} cells. The limit is {ALWAYS_ALLOWED_CELLS:,}, or as many numbers as take "
            f"{MAX_EXPANSION} times the file's size. If it really holds that many, save it uncompressed."
        )
