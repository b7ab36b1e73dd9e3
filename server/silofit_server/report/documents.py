"""Tables as Word and LaTeX documents, and in Word their figures too. Whatever a cell holds stays text."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

from silofit_common.console import printable
from silofit_common.text_table import TextTable
from silofit_server.report.paper import INDENT, Exhibit
from silofit_server.report.rendering import rendered, title_of

LATEX_LETTERS, LATEX_LINES = 100, 22  # of small type on a page, if each line of a table takes two
PORTRAIT_LETTERS, LANDSCAPE_LETTERS = 125, 170
# The soft hyphen, and the marks that part or join letters or give their direction.
_INVISIBLE = "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
_COMMANDS = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega geq leq neq approx times pm rightarrow "
    "infty mu"
)
_MARKS = "αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΦΨΩ≥≤≠≈×±→∞µ"
_SYMBOLS = {
    **{mark: f"\\{name}" for mark, name in zip(_MARKS, _COMMANDS.split(), strict=True)},
    **{chr(ord("₀") + digit): f"_{digit}" for digit in range(10)},
    "ο": "o",
    "−": "-",
}
# Any other character that pdflatex has no shape for is set as a question mark, so that the document still compiles.
_PREAMBLE = r"""% Needs \usepackage{booktabs}. For other scripts than Latin and Greek, use xelatex or lualatex.
\providecommand{\silofitchar}[1]{\ifdefined\Umathchar#1\else
\ifcsname u8:\detokenize{#1}\endcsname{\fontencoding{T1}\selectfont#1}\else?\fi\fi}
"""
_LATEX = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "-": "-{}",
    **dict.fromkeys("\n\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u3000", " "),
    **dict.fromkeys("\u00a0\u2007", "~"),
    **dict.fromkeys("\u2006\u2008\u2009\u200a\u202f\u205f", r"\,"),
    **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff", ""),
    "\u00ad": r"\-",
    "–": "--",
    "²": r"\textsuperscript{2}",
    **{mark: f"${name}$" for mark, name in _SYMBOLS.items()},
}


def _legible(text: str) -> str:
    """Return the text with its spaces and invisible marks, and with a question mark for each control character."""
    spaced = re.sub("[\t\r\v\f\x85\u2028\u2029]", " ", text)
    return "".join(mark if mark in _INVISIBLE else printable(mark) for mark in spaced)


def _latex(text: str) -> str:
    def spelled(mark: str) -> str:
        return _LATEX.get(mark, mark if mark.isascii() else rf"\silofitchar{{{mark}}}")

    return r"\quad " * text.startswith(INDENT) + "".join(map(spelled, _legible(text.strip())))


def latex(tables: Sequence[TextTable]) -> bytes:
    """Return the tables for \\input. One that would not fit a page is cut into parts."""
    parts = [_PREAMBLE]
    for table in tables:
        has_room = sum(table.widths(10**9)) <= LATEX_LETTERS
        for place, part in enumerate(table.in_parts(LATEX_LETTERS, LATEX_LINES * (1 + has_room))):
            parts.append(_latex_table(part, goes_on=place > 0))
            if len(parts) % 10 == 0:  # LaTeX can hold only so many tables back
                parts.append(r"\clearpage")
    return "\n".join(parts).encode()


def _latex_table(table: TextTable, goes_on: bool) -> str:
    heading, *lines = (
        r"\raggedright " + r" & \raggedleft ".join(map(_latex, line)) + r" \tabularnewline"
        for line in (table.headings, *table.lines)
    )
    widths = table.widths(LATEX_LETTERS)
    room = max(sum(widths), 0.8 * LATEX_LETTERS)
    columns = "".join(rf"p{{\dimexpr{width / room - 0.0005:.3f}\linewidth-2\tabcolsep}}" for width in widths)
    parts = [
        r"\begin{table}[htbp]\centering\scriptsize\setlength{\tabcolsep}{3pt}" + r"\addtocounter{table}{-1}" * goes_on,
        rf"\caption{{{_latex(table.caption)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"),
        rf"\par\smallskip\raggedright {_latex(table.footnote)}",
        "\\end{table}\n",
    ]
    return "\n".join(parts)


def word(title: str, methods: Sequence[str], exhibits: Sequence[Exhibit], flow: str | None = None) -> bytes:
    from docx import Document
    from docx.enum.section import WD_ORIENT
    from docx.enum.style import WD_STYLE_TYPE
    from docx.shared import Inches, Pt

    document = Document()
    document.core_properties.author = document.core_properties.comments = ""
    page = document.sections[0]
    page.left_margin = page.right_margin = Inches(0.7)
    room = PORTRAIT_LETTERS
    if any(len(each.table.in_parts(room)) > 1 for each in exhibits):
        page.orientation, page.page_width, page.page_height = WD_ORIENT.LANDSCAPE, page.page_height, page.page_width
        room = LANDSCAPE_LETTERS
    small = document.styles.add_style("Cell", WD_STYLE_TYPE.PARAGRAPH)
    small.font.size, small.paragraph_format.space_after = Pt(8), 0
    document.add_heading(_legible(title), 1)
    for text in methods:
        document.add_paragraph(_legible(text))
    figures = count(1)
    for number, exhibit in enumerate(exhibits, 1):
        for part in replace(exhibit.table, caption=f"Table {number}. {exhibit.table.caption}").in_parts(room):
            _add_table(document, part, room)
        for svg in exhibit.figures.values():
            _add_figure(document, svg, f"Figure {next(figures)}. {title_of(svg)} (with table {number})")
    if flow:
        _add_figure(document, flow, f"Figure {next(figures)}. {title_of(flow)}")
    document.save(stream := io.BytesIO())
    return stream.getvalue()


def _add_table(document: Any, table: TextTable, room: int) -> None:
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.shared import Inches, Pt

    document.add_paragraph(_legible(table.caption), "Caption").paragraph_format.keep_with_next = True
    made = document.add_table(0, len(table.headings), "Light List")
    made.autofit = False
    for column, width in zip(made.columns, table.widths(room), strict=True):
        column.width = Inches(7.05 * width / PORTRAIT_LETTERS)
    for index, line in enumerate((table.headings, *table.lines)):
        for place, (cell, text) in enumerate(zip(made.add_row().cells, line, strict=True)):
            paragraph = cell.paragraphs[0]
            paragraph.add_run(_legible(text)).bold = not index
            paragraph._p.style = "Cell"  # by its id, since looking a name up takes longer than all the rest
            paragraph.paragraph_format.keep_with_next = index < 30
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if place else None
    document.add_paragraph().add_run(_legible(table.footnote)).font.size = Pt(8)


def _add_figure(document: Any, svg: str, caption: str) -> None:
    """Add it as a picture, since not every reader of a Word file shows SVG. A tall one is made to fit the page."""
    from docx.shared import Inches

    paragraph = document.add_paragraph()
    paragraph.paragraph_format.keep_with_next = True
    picture = paragraph.add_run().add_picture(io.BytesIO(_as_png(svg)))
    page = document.sections[0]
    share = min(1.0, Inches(7.05) / picture.width, (page.page_height - Inches(2.6)) / picture.height)
    picture.width, picture.height = round(picture.width * share), round(picture.height * share)
    document.add_paragraph(_legible(caption), "Caption")


@lru_cache(maxsize=64)
def _as_png(svg: str) -> bytes:
    """Each site's document has mostly the same figures."""
    return rendered(svg, "png")
