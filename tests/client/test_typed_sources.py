"""Sources whose columns have types keep their meaning: databases, Parquet folders, and SAS, Stata and SPSS files."""

import adbc_driver_postgresql.dbapi
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest

import silofit
from silofit_client.tables.database import Database
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source
from support.admissions import admissions, halves
from support.postgres import postgresql


def days(*dates):
    return [float(np.datetime64(each, "D").astype(int)) for each in dates]


def levels(column):
    return [column.categories.labels[code] for code in column.categories.codes]


STAYS = """
CREATE TYPE stage AS ENUM ('3', '1', '2');
CREATE DOMAIN price AS money;
CREATE TABLE stays (
    fee money, extra price, dose numeric(8, 3), stage stage, stay interval, id uuid, day date, at timestamptz,
    ward char(6), alive boolean, share real, tags text[], notes jsonb
);
INSERT INTO stays VALUES
    (12.34, 1000.5, 1.750, '1', '36 hours', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '2020-03-01',
     '2020-03-01 00:00', 'east', true, 5.7, '{a}', '{}'),
    (-5, 2, 12.125, '3', '2 days', 'b0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '1939-12-31',
     '2021-01-02 00:00', 'west', false, 0.1, '{b}', '[]')
"""


@pytest.mark.thorough
def test_postgresqls_types_keep_their_meaning_whatever_ends_the_query():
    with postgresql("secret") as uri:
        with adbc_driver_postgresql.dbapi.connect(uri, autocommit=True) as connection, connection.cursor() as cursor:
            for statement in STAYS.split(";"):
                cursor.execute(statement)
        for ending in (";\n", " -- all of them", "; /* done; */\n"):
            source = Source(Database(uri, f"SELECT * FROM stays{ending}"), ReadOptions.of({"decimal": ","}))
            table = source.read(["id"])
            numbers = {"fee": [12.34, -5], "extra": [1000.5, 2], "dose": [1.75, 12.125], "stay": [1.5, 2]}
            numbers |= {"alive": [1, 0]}
            assert {name: table[name].numbers.tolist() for name in numbers} == numbers
            assert table["stage"].kind == "category" and table["stage"].order == ("3", "1", "2")
            assert table["day"].kind == table["at"].kind == "date" and levels(table["ward"]) == ["east", "west"]
            assert levels(table["id"])[0] == "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


def test_a_parquet_folder_has_the_rows_of_a_linked_partition_and_may_mix_dictionaries_with_strings(tmp_path):
    first, second = halves(table := admissions()[["age", "sex", "cost"]])
    for folder, part in (("stays/year=2019", first.astype({"sex": "category"})), ("elsewhere", second)):
        (tmp_path / folder).mkdir(parents=True)
        pyarrow.parquet.write_table(pa.Table.from_pandas(part), tmp_path / folder / "part.parquet")
    (tmp_path / "stays/year=2020").symlink_to(tmp_path / "elsewhere")
    assert levels(Source(tmp_path / "stays").read()["sex"]) == table.sex.tolist()


def test_a_transport_file_of_two_datasets_asks_which(tmp_path):
    files = []
    for name, table in (("DM", pd.DataFrame({"age": [50.0, 60]})), ("VS", pd.DataFrame({"sbp": [120.0, 130, 140]}))):
        pyreadstat.write_xport(table, path := tmp_path / f"{name}.xpt", table_name=name, file_format_version=5)
        files.append(path.read_bytes())
    (path := tmp_path / "both.xpt").write_bytes(files[0] + files[1][240:])
    with pytest.raises(silofit.InputError, match=r"DM, VS.*--sheet"):
        Source(path).read()
    assert Source(path, ReadOptions.of({"sheet": "vs"})).read()["sbp"].numbers.tolist() == [120, 130, 140]


@pytest.mark.parametrize("ending", [".dta", ".parquet"])
def test_a_four_byte_float_passes_the_filter_that_its_text_passes(tmp_path, ending):
    table = pd.DataFrame({"hba1c": np.resize([5.6, 5.7, 5.8], 60).astype(np.float32), "y": np.arange(60.0)})
    path = tmp_path / f"north{ending}"
    table.to_stata(path, write_index=False) if ending == ".dta" else table.to_parquet(path)
    assert silofit.fit([path], formula="y ~ 1", where="hba1c >= 5.7", strategy="exact").rows == 40


@pytest.mark.parametrize(
    ("ending", "display", "numbers", "wanted"),
    [
        (".dta", "%tm", [722, 0], ["2020-03-01", "1960-01-01"]),
        (".dta", "%tq", [241, -1], ["2020-04-01", "1959-10-01"]),
        (".dta", "%tdDD/NN/CCYY", [21975, -1], ["2020-03-01", "1959-12-31"]),
        (".xpt", "MONYY7.", [21975, 0], ["2020-03-01", "1960-01-01"]),
        (".xpt", "DTDATE9.", [21975 * 86400, 0], ["2020-03-01", "1960-01-01"]),
        (".sav", "MOYR8", [159750 * 86400, 141428 * 86400], ["2020-03-01", "1970-01-01"]),
        (".por", "DATE11", [159750 * 86400, 141428 * 86400], ["2020-03-01", "1970-01-01"]),
    ],
)
def test_a_number_that_its_format_makes_a_date_is_that_date(tmp_path, ending, display, numbers, wanted):
    write = getattr(pyreadstat, "write_" + {".xpt": "xport"}.get(ending, ending[1:]))
    write(
        pd.DataFrame({"SEEN": np.array(numbers, float)}),
        path := tmp_path / f"a{ending}",
        variable_format={"SEEN": display},
    )
    column = Source(path).read()["seen"]
    assert column.kind == "date" and column.days.tolist() == days(*wanted)


def test_one_impossible_date_in_a_stata_file_is_named_and_matters_only_if_the_column_is_used(tmp_path):
    table = pd.DataFrame({"seen": np.append(21975.0 + np.arange(39), 99999999), "y": np.arange(40.0) % 7})
    pyreadstat.write_dta(table, path := tmp_path / "north.dta", variable_format={"seen": "%td"})
    assert silofit.fit([path], formula="y ~ 1", strategy="exact").rows == 40
    with pytest.raises(silofit.InputError, match=r"(?s)(?=.*'seen')(?=.*row 40)(?=.*99999999)"):
        silofit.fit([path], formula="y ~ year(seen)", strategy="exact")


def test_the_names_of_subfolders_are_read_as_the_cells_of_a_csv_file_are(tmp_path):
    for name in ("0389", "389", "__HIVE_DEFAULT_PARTITION__"):
        (folder := tmp_path / f"icd={name}/ward=A%2FB/year=2020").mkdir(parents=True)
        pyarrow.parquet.write_table(pa.table({"cost": [1.5]}), folder / "part.parquet")
    table = Source(tmp_path).read()
    assert table["icd"].twice_spelled == ["0389", "389"]
    assert table["icd"].is_missing.tolist() == [False, False, True]
    assert levels(table["ward"]) == ["A/B"] * 3
    assert table["year"].numbers.tolist() == [2020] * 3


def test_subfolders_that_spell_a_number_in_two_ways_give_two_levels(tmp_path):
    table = admissions()[["age", "cost"]].assign(icd=lambda rows: np.resize(["0389", "389", "410"], len(rows)))
    table.to_parquet(tmp_path / "stays", partition_cols=["icd"])
    assert silofit.fit(tmp_path / "stays", formula="cost ~ age + icd").levels["icd"] == ["0389", "389", "410"]
