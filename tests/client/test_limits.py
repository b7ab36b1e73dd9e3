"""Outsize and damaged files end quickly in a plain message, within a gigabyte."""

import gzip
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest

from silofit_common.errors import InputError
from support.tables import ROOT
from support.ward import clean, fit, save, workbook

POOL = {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # the usual one reserves a gigabyte that it does not use


def fuzz(*arguments):
    command = [sys.executable, "-m", "support.fuzz", *map(str, arguments)]
    shown = subprocess.run(
        command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=280, env=os.environ | POOL
    )
    assert shown.returncode == 0, shown.stdout[-300:] + shown.stderr[-3000:]
    return shown.stdout


@pytest.mark.thorough
def test_files_that_expand_without_end_are_refused_under_a_memory_cap(tmp_path):
    book = workbook(clean())
    book.active["Z1048576"] = "oops"
    book.save(tmp_path / "stray.xlsx")
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"x,cost\n") + gzip.compress(b"1,2\n" * 10**6) * 300)
    repeated = pa.DictionaryArray.from_arrays(pa.repeat(0, 10**5), ["x" * 90_000])
    pyarrow.parquet.write_table(pa.table({"ward": repeated}), tmp_path / "text.parquet", store_schema=False)
    pyarrow.parquet.write_table(pa.table({"cost": pa.nulls(10**8)}), tmp_path / "zeros.parquet")
    rows, stray, text, zeros = fuzz("read", *sorted(tmp_path.iterdir())).splitlines()
    assert "Z1048576" in stray and all("limit" in each for each in (rows, text, zeros))


@pytest.mark.parametrize("row", [0, 5, 400_000])
def test_an_overlong_cell_is_named_plainly(tmp_path, row):
    lines = ["x,cost", *["1,2"] * 500_000]
    lines[row] = "x" * 3_000_000 + ",2"
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"row {row + 1}: it is over the limit of 1,000,000 characters"):
        fit(tmp_path / "t.csv")


def test_the_first_ragged_row_ends_the_reading(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"x,cost\n" + b"1,2\n" * 300 + b"1,2,3\n" * 10**6 + b"\xff")
    with pytest.raises(InputError, match="row 302: it has 3 fields"):
        fit(tmp_path / "t.csv")


@pytest.mark.thorough
def test_the_reader_survives_damaged_files_of_every_kind(tmp_path):
    endings = ("csv", "tsv", "csv.gz", "xlsx", "parquet", "sav", "dta", "xpt")
    outcomes = fuzz("tables", *(save(clean(), tmp_path / f"t.{each}") for each in endings)).split()
    assert {"read", "refused"} == set(outcomes)


@pytest.mark.thorough
def test_the_checkpoint_loader_survives_damaged_checkpoints(tmp_path):
    assert {"finished", "refused"} == set(fuzz("checkpoints", tmp_path).split())


@pytest.mark.thorough
def test_a_crash_of_the_reader_of_statistical_files_is_a_plain_message(tmp_path, monkeypatch):
    (tmp_path / "pyreadstat.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InputError, match=r"t\.sav: it is damaged"):
        fit(save(clean(), tmp_path / "t.sav"))
