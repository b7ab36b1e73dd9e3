"""The audit log's hash chain. Each line ends with the SHA-256 of the hash before it and of its own text.

Lines from before the chain have no hash. The first one that has covers them all.
"""

import errno
import hashlib
import os
import re
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

AUDIT_FILE = "audit.jsonl"
_ENDING = re.compile(rb', "hash": "([0-9a-f]{64})"}\n\Z')
_ENDING_BYTES = 78


def _hash(before: bytes, text: bytes) -> bytes:
    return hashlib.sha256(before + text).hexdigest().encode()


def _last_hash(log: FileIO) -> bytes:
    size = log.seek(0, os.SEEK_END)
    log.seek(max(size - _ENDING_BYTES, 0))
    ending = log.read()
    if found := _ENDING.search(ending):
        return found[1]
    if ending and not ending.endswith(b"\n"):  # a power cut has torn the last line
        log.write(b"\n")
    log.seek(0)
    return hashlib.file_digest(log, "sha256").hexdigest().encode()


def append(path: Path, entry: bytes) -> None:
    """Add a JSON object as the next line, whole or not at all."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    with FileLock(path.with_name(f".{path.name}.lock")), path.open("a+b", buffering=0) as log:
        text = entry.removesuffix(b"}")
        line = text + b', "hash": "' + _hash(_last_hash(log), text) + b'"}\n'
        if (written := log.write(line)) < len(line):
            log.truncate(log.tell() - written)
            raise OSError(errno.ENOSPC, "there is no room for the whole line")


class Chain(NamedTuple):
    lines: int
    last_hash: str  # empty if no line has one
    breaks: list[int]  # the lines that do not follow from those before them


def verify(path: Path) -> Chain:
    everything = hashlib.sha256()
    before = last = b""
    breaks = []
    number = 0
    with path.open("rb") as log:
        for number, line in enumerate(log, 1):
            found = _ENDING.search(line)
            before = before or everything.hexdigest().encode()
            if found[1] != _hash(before, line[: found.start()]) if found else last:
                breaks.append(number)
            before = found[1] if found else b""
            last = before or last
            everything.update(line)
    return Chain(number, last.decode(), breaks)
