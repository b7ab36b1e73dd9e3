"""A file as people really save it gives the same model as the clean file, or a message with the place and the cure."""

import gzip
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest

import silofit
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source
from silofit_common.errors import InputError

RANDOM = np.random.default_rng(0)
HEADER = ["âge", "income", "smoker", "town", "y"]
ROWS = [
    [f"{age:.1f}", f"{income:.2f}", str(smoker), town, f"{age / 9 + income / 900 + smoker + len(town) + noise:.3f}"]
    for age, income, smoker, town, noise in zip(
        RANDOM.uniform(20, 80, 60), RANDOM.uniform(900, 90000, 60), RANDOM.integers(0, 2, 60),
        RANDOM.choice(["Genève", "Zürich", "Bern"], 60), RANDOM.normal(size=60), strict=True,
    )
]  # fmt: skip
OWN = [HEADER, *ROWS[40:]]
TOTALS = [f"{sum(float(row[i]) for row in OWN[1:]):.3f}" if i != 3 else "" for i in range(5)]
MEANS = [each and f"{float(each) / 20:.3f}" for each in TOTALS]
SDS = [f"{np.std([float(row[i]) for row in OWN[1:]], ddof=1):.3f}" if i != 3 else "" for i in range(5)]


def text(rows=OWN, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def changed(change, rows=OWN, header=False):
    return [[change(cell, i) if header or row is not rows[0] else cell for i, cell in enumerate(row)] for row in rows]


def grouped(cell, column):
    return f"{float(cell):,.2f}" if column == 1 else cell


SAVED = {
    "decimal commas": text(changed(lambda cell, _: cell.replace(".", ",")), ";"),
    "european thousands": text(changed(lambda c, i: grouped(c, i).translate(str.maketrans(".,", ",."))), ";"),
    "spaced thousands": text(changed(lambda c, i: grouped(c, i).translate(str.maketrans(".,", ",\u00a0"))), ";"),
    "quoted thousands": text(changed(lambda c, i: f'"{grouped(c, i)}"')),
    "tabs": text(separator="\t"),
    "pipes": text(separator="|"),
    "spaces after separators": text(separator=", "),
    "spaces before quotes": text(changed(lambda cell, _: f'"{cell}"', header=True), ", "),
    "trailing separator": text(end=",\n"),
    "trailing separator on rows only": text([HEADER]) + text(OWN[1:], end=",\n"),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text(separator="\t", end="\r\n").encode("utf-16"),
    "windows-1252": text().encode("cp1252"),
    "crlf": text(end="\r\n"),
    "cr": text(end="\r"),
    "no last line end": text().rstrip(),
    "decomposed": unicodedata.normalize("NFD", text()),
    "title": "Ward export, March\n\n" + text(),
    "title as wide as the table": "Report,Ward 3,2024,March,final\n\n" + text(),
    "comment": "# exported today, ward 3, v2, final, checked, signed\n" + text(),
    "padded title": "Ward export,,,,\n,,,,\n" + text(),
    "excel separator line": "sep=;\n" + text(separator=";"),
    "blank rows": "\n" + text(OWN[:5]) + "\n  \n,,,,\n,,\n" + text(OWN[5:]) + "\n\n",
    "unnamed index": text([["", *HEADER], *([str(n), *row] for n, row in enumerate(OWN[1:]))]),
    "r row names": text([HEADER, *([f'"{n}"', *row] for n, row in enumerate(OWN[1:]))]),
    "labelled totals": text([*OWN, ["Total", *TOTALS[1:]]]),
    "totals with a label among the levels": text([*OWN, [*TOTALS[:3], "Total", TOTALS[4]]]),
    "unlabelled totals": text([*OWN, [*TOTALS[:3], "Bern", TOTALS[4]]]),
    "totals above a source": text([*OWN, [*TOTALS[:3], "Total", TOTALS[4]], ["", "", "", "Source: ward", ""]]),
    "unlabelled totals above a source": text([*OWN, [*TOTALS[:3], "Bern", TOTALS[4]], ["", "", "", "Source", ""]]),
    "count, mean and sd": text(
        [*OWN, ["20", "20", "20", "N", "20"], [*MEANS[:3], "Mean", MEANS[4]], [*SDS[:3], "Std. dev.", SDS[4]]]
    ),
    "footnote": text() + "\nSource: ward records\n",
    "capitals and stray spaces": text(changed(lambda cell, _: f" {cell.upper()} ", header=True)),
    "another order": text([row[::-1] for row in OWN]),
    "extra column": text([[*HEADER, "note"], *([*row, f"n{n}"] for n, row in enumerate(OWN[1:]))]),
    "true and false": text(changed(lambda cell, i: {"0": "FALSE", "1": "TRUE"}[cell] if i == 2 else cell)),
}


@pytest.fixture
def fit(tmp_path):
    others = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, rows in zip(others, (ROWS[:20], ROWS[20:40]), strict=True):
        path.write_text(text([HEADER, *rows]), encoding="utf-8")

    def run(content, name="c.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return silofit.fit([*others, tmp_path / name], "y", strategy="exact", **options)

    return run


@pytest.mark.parametrize("form", SAVED)
def test_another_way_of_saving_gives_the_same_model_and_predictions(fit, form, tmp_path):
    clean = fit(text())
    expected = clean.predict(tmp_path / "c.csv")
    model = fit(SAVED[form])
    assert model.sites["c"].rows == 20
    assert (model.intercept, model.coefficients) == (clean.intercept, clean.coefficients)
    np.testing.assert_array_equal(clean.predict(tmp_path / "c.csv"), expected)


def test_gzip_parquet_and_workbooks_give_the_same_model(fit, tmp_path):
    clean = fit(text()).coefficients
    frame = pd.read_csv(tmp_path / "c.csv", float_precision="round_trip").astype({"smoker": bool, "town": "category"})
    frame.to_parquet(tmp_path / "c.parquet")
    book = openpyxl.Workbook()
    for row in (["Ward export"], [], HEADER, *frame.astype(object).to_numpy().tolist(), ["Total", float(TOTALS[1])]):
        book.active.append(row)
    book.save(tmp_path / "c.xlsx")
    assert fit(gzip.compress(text().encode()), "c.csv.gz").coefficients == clean
    assert fit(None, "c.parquet").coefficients == clean
    assert fit(None, "c.xlsx").coefficients == clean
    book.copy_worksheet(book.active).title = "Old"
    book.save(tmp_path / "c.xlsx")
    with pytest.raises(InputError, match=r"several sheets.*--sheet"):
        fit(None, "c.xlsx")
    assert fit(None, "c.xlsx", read={"sheet": "old"}).coefficients == clean


def with_cell(row, column, cell):
    return text(
        [[cell if (r, c) == (row, column) else each for c, each in enumerate(line)] for r, line in enumerate(OWN)]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", r"c\.csv is empty"),
        (text([HEADER]), r"c\.csv has a header but no rows"),
        (text(OWN[1:]), r"c\.csv, row 1: this holds numbers.*Add a header"),
        ("Title\n\n" + with_cell(4, 1, "n.d."), r"c\.csv, row 7, column 'income': 'n\.d\.'.*--na"),
        (with_cell(4, 1, "-inf"), r"c\.csv, row 5, column 'income'.*an infinity"),
        (with_cell(4, 1, "1,234"), r"c\.csv, row 5: it has 6 fields where the table has 5"),
        (text()[:-16], r"c\.csv, row 21: it has \d fields"),
        (text([[*row, row[1]] for row in OWN]), r"c\.csv, column 'income': two columns have this name"),
        (
            text(changed(lambda cell, i: f"{cell}%" if i == 0 else cell)),
            r"row 2, column 'âge'.*text where a number is expected",
        ),
        (text(changed(lambda cell, i: "2024-03-01" if i == 0 else cell)), r"'âge' holds dates at c"),
        (
            text(changed(lambda cell, i: ("low", "high")[cell < "5"] if i == 0 else cell)),
            r"text at c but bare numbers at a, b",
        ),
        (b"\x00\x01\x02\xff" * 50, r"c\.csv"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_place(fit, content, message):
    with pytest.raises(InputError, match=message):
        fit(content, features=HEADER[:4])


@pytest.mark.parametrize(
    "spelling", ["2024-03-{:02}", "{:02}/03/2024", "{}.3.2024", "{:02}MAR2024", "March {}, 2024", "2024-03-{:02} 10:30"]
)
def test_dates_never_become_levels(spelling):
    table = pd.DataFrame(
        {"seen": [spelling.format(1 + n % 9) for n in range(40)], "x": range(40), "y": RANDOM.normal(size=40)}
    )
    model = silofit.fit(table, "y", strategy="exact")
    assert list(model.coefficients) == ["x"]
    assert "'seen' is left out: it holds dates" in model.notes[0]


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [("x;y\n1.234;1\n2.500;2\n", 1.234, 1234), ('x,y\n"1,234",1\n"2,500",2\n', 1234, 1.234)],
)
def test_a_number_that_reads_both_ways_needs_the_decimal_mark(tmp_path, content, point, comma):
    (path := tmp_path / "t.csv").write_text(content)
    assert "--decimal" in Source(path).read()["x"].problem
    assert Source(path, ReadOptions(decimal=".")).read()["x"].numbers[0] == point
    assert Source(path, ReadOptions(decimal=",")).read()["x"].numbers[0] == comma


def test_vietnamese_names_match_in_either_unicode_form():
    table = pd.DataFrame({"tỉnh": ["Hà Nội", "Huế", "Đà Nẵng"] * 5, "y": RANDOM.normal(size=15)})
    apart = table.rename(columns=lambda name: unicodedata.normalize("NFD", name))
    apart.iloc[:, 0] = [unicodedata.normalize("NFD", level) for level in table["tỉnh"]]
    assert list(silofit.fit([table, apart], "y", strategy="exact").coefficients) == ["tỉnh=Hà Nội", "tỉnh=Đà Nẵng"]


def test_explicit_options_settle_what_a_reader_cannot_know(tmp_path):
    (path := tmp_path / "t.txt").write_bytes("město:y\nŘíčany:.\nBrno:2\n".encode("cp1250"))
    table = Source(path, ReadOptions(separator=":", encoding="cp1250", missing_markers=(".",))).read()
    assert table["město"].categories.labels == ["Brno", "Říčany"]
    assert table["y"].is_missing.tolist() == [True, False]


def test_a_fault_far_into_a_large_file_is_found_with_its_row(tmp_path):
    lines = ["x,y", *(f"{n}.25,{n % 7}" for n in range(400_000))]
    lines[5], lines[350_000] = " ", "oops,1"
    (path := tmp_path / "big.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="row 350001, column 'x': 'oops'"):
        silofit.fit(path, "y")
    path.write_bytes("\n".join([*lines[:300_000], "é,1"]).encode("cp1252"))
    with pytest.raises(InputError, match="Give --encoding"):
        silofit.fit(path, "y")


def test_total_is_an_ordinary_level_where_other_rows_have_it(tmp_path):
    (path := tmp_path / "t.csv").write_text("hip,y\ntotal,1\npartial,5\npartial,2\ntotal,4\n")
    assert len(Source(path).read()) == 4


def test_a_quote_that_never_closes_and_a_header_one_field_short_are_errors(fit):
    with pytest.raises(InputError, match="row 6: a quote opens"):
        fit(text([[*HEADER, "note"], *([*row, '"big' if n == 4 else "ok"] for n, row in enumerate(OWN[1:]))]))
    with pytest.raises(InputError, match="header has 5 fields, but most rows have 6"):
        fit(text(changed(lambda cell, i: "40,100" if i == 1 else cell)))


def test_a_missing_code_is_found_in_a_float32_column():
    table = pd.DataFrame({"x": np.float32([1, 2, -99.9, 4]), "y": [2, 4, 0, 8]})
    assert silofit.fit(table, "y", strategy="exact", na="x=-99.9").coefficients["x"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("country,x,y\nAT,1,2\nDE,2,3\nFI,3,5\nSE,4,0\nTotal,10,10\n", 4),
        ("country,year,y\nAT,2020,2\nDE,2020,3\nSE,2020,7\nMean,2020,4\n", 3),
        ("name,x,y\nAl,1,2\nBo,2,3\nEd,3,5\nMax,6,2\nMean,3,3\n", 4),
        ("grade,x,y\nA,1,2\nB,2,3\nC,3,5\nN,6,2\nMean,3,3\n", 4),
    ],
)
def test_a_level_that_looks_like_a_figures_label_keeps_its_row(content, rows, tmp_path):
    (path := tmp_path / "t.csv").write_text(content)
    assert len(Source(path).read()) == rows


@pytest.mark.parametrize(
    ("content", "places", "rows"),
    [
        ("hip,x\npartial,1\npartial,2\ntotal,9\n", "4", 3),
        ("name,rating,year,y\nAl,good,2020,1\nBo,poor,2020,2\nEd,average,2020,4\nMax,good,2020,9\n", "4, 5", 4),
        ("rule,year,y\nfirst,2020,1\nlast,2020,2\nmean,2020,4\nmedian,2020,5\nmax,2020,9\n", "4, 5, 6", 5),
    ],
)
def test_last_rows_that_only_say_total_are_asked_about(content, places, rows, tmp_path):
    (path := tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=f"row {places}: .* give --skip-footer 0"):
        Source(path).read()
    assert len(Source(path, ReadOptions(skip_footer=0)).read()) == rows


def test_a_header_of_years_can_be_named_as_the_header(tmp_path):
    (path := tmp_path / "t.csv").write_text("2022,2023,y\n1,2,3\n")
    with pytest.raises(InputError, match="--header-row 1"):
        Source(path).read()
    assert Source(path, ReadOptions(header_row=1)).read().names == ["2022", "2023", "y"]


def test_durations_are_days_whatever_their_storage_and_long_codes_do_not_merge():
    stays = pd.Series(pd.to_timedelta([1, 2, 5], unit="D"))
    tables = [pd.DataFrame({"stay": stays.dt.as_unit(unit), "y": [2, 4, 10]}) for unit in ("s", "ns")]
    assert silofit.fit(tables, "y", strategy="exact").coefficients["stay"] == pytest.approx(2)
    with pytest.raises(InputError, match="too long to tell"):
        silofit.fit(pd.DataFrame({"ward": [1e18, 1e18 + 200], "y": [1, 2]}), "y", categorical="ward")
