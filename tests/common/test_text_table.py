from silofit_common.text_table import TextTable

TABLE = TextTable(["", "<n>", "empty"], [["年齢", "1", ""], ["a\x1b&b", "1,000", ""]], "Counts", "Of people.")


def test_a_terminal_gets_aligned_columns_and_no_control_character():
    assert TABLE.without_empty_columns().as_text().splitlines() == [
        "Counts",
        "        <n>",
        "----  -----",
        "年齢      1",
        "a?&b  1,000",
        "Of people.",
    ]


def test_a_page_gets_every_cell_as_text():
    page = TABLE.as_html([["red", "blue"], ["blue", "red"]])
    assert '<th scope="col">&lt;n&gt;</th>' in page
    assert '&amp;b</th><td style="background:blue">1,000</td>' in page


def test_the_parts_of_a_large_table_hold_every_cell_once_and_repeat_the_first_column():
    lines = [[f"row {row}", *(f"{row}.{column}" for column in range(9))] for row in range(5)]
    parts = TextTable(["", *"abcdefghi"], lines, "Wide", "Note").in_parts(40, 3)
    cells = [cell for part in parts for line in part.lines for cell in line[1:]]
    assert sorted(cells) == sorted(cell for line in lines for cell in line[1:])
    assert all(line[0] == f"row {line[1][0]}" for part in parts for line in part.lines)
    assert [part.footnote for part in parts] == [""] * 5 + ["Note"]
    assert parts[0].caption == "Wide, part 1 of 6"
