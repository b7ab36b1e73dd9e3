"""Reading settings and writing results without losing what was there."""

import csv
import io
import os
import sys
import time
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from silofit_common.errors import InputError
from silofit_common.names import as_number

FINISHED_FILES = ("model.json", "description.json", "curves.json", "validation.json", "rates.json")


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(data)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Replace the file in one step. If the write fails, the old file stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def refuse_finished_model(folder: Path) -> None:
    for name in (name for name in FINISHED_FILES if (folder / name).exists()):
        raise InputError(
            f"{folder} holds a finished {Path(name).stem}. Choose another --out, or replace it with --overwrite."
        )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's keys, in lower case and with underscores for hyphens."""
    return parse_toml(read_text(path), str(path))


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    try:
        settings = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid TOML: {error}.") from None
    return {name.lower().replace("-", "_"): value for name, value in settings.items()}


def csv_text(rows: Iterable[Sequence[object]], separator: str = ",") -> str:
    """Rows in which a spreadsheet shows text as text: what it would run as a formula gets an apostrophe."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def csv_bytes(rows: Iterable[Sequence[object]], separator: str = ",") -> bytes:
    """Write CSV with a byte-order mark, without which Excel on Windows does not take it for UTF-8."""
    return csv_text(rows, separator).encode("utf-8-sig" if sys.platform == "win32" else "utf-8")


def _replace(draft: Path, path: Path) -> None:
    """Windows replaces no file that another program has open, as a virus scanner may for a moment."""
    for pause in (0.01, 0.1, 0.5, 1.0, 2.0) if sys.platform == "win32" else ():
        try:
            draft.replace(path)
            return
        except PermissionError:
            time.sleep(pause)
    draft.replace(path)


def _inert(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) and as_number(cell) is None:
        return "'" + cell
    return cell
