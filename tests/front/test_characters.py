"""Spaces and invisible marks in a label stay what they are in a report."""

import io

import docx
import pytest

from silofit_common.console import printable
from silofit_common.text_table import TextTable
from silofit_server.report.documents import latex, word
from silofit_server.report.paper import Exhibit


def table_with(label):
    return [TextTable(["", label], [[label, "1"]], label, label)]


def texts_in_word(label):
    document = docx.Document(io.BytesIO(word(label, [label], [*map(Exhibit, table_with(label))])))
    heading, methods, caption, footnote = (each.text for each in document.paragraphs)
    cells = document.tables[0].cell(0, 1).text, document.tables[0].cell(1, 0).text
    return {heading, methods, caption.removeprefix("Table 1. "), footnote, *cells}


@pytest.mark.parametrize("mark", "\u00a0\u2009\u202f\u2003\u3000\u00ad\u200b\u200c\u200f", ids=ascii)
def test_word_keeps_the_character(mark):
    assert texts_in_word(f"5{mark}mg") == {f"5{mark}mg"}


@pytest.mark.parametrize(("mark", "shown"), [("\t", " "), ("\u2028", " "), ("\x1b", "?"), ("\u202e", "?")], ids=ascii)
def test_word_takes_no_control_character(mark, shown):
    assert texts_in_word(f"5{mark}mg") == {f"5{shown}mg"}


@pytest.mark.parametrize(
    ("mark", "command"),
    [("\u00a0", "~"), ("\u2009", r"\,"), ("\u202f", r"\,"), ("\u3000", " "), ("\u00ad", r"\-"), ("\u200b", "")],
    ids=ascii,
)
def test_latex_has_its_own_command_for_the_character(mark, command):
    assert latex(table_with(f"5{mark}mg")).decode().count(f"5{command}mg") == 4


def test_figures_and_the_console_keep_spaces_too():
    assert printable("5\u00a0mg\u2009%\x1b") == "5\u00a0mg\u2009%?"
