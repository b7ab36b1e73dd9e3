"""Tables as Word and LaTeX documents. Whatever a cell holds stays text."""

import io
from collections.abc import Sequence

from silofit_common.console import printable
from silofit_server.report.paper import PaperTable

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
    "\n": " ",
    "–": "--",
    "²": r"\textsuperscript{2}",
}


def _latex(text: str) -> str:
    return r"\quad " * text.startswith("  ") + printable(text.strip()).translate(str.maketrans(_LATEX))


def latex(tables: Sequence[PaperTable]) -> bytes:
    """For \\input, with the booktabs package."""
    parts = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        heading, *lines = (" & ".join(map(_latex, line)) + r" \\" for line in (table.headings, *table.lines))
        parts += [
            r"\begin{table}[htbp]\centering\small",
            rf"\caption{{{_latex(table.caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
            *(r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"),
            rf"\par\footnotesize {_latex(table.footnote)}",
            "\\end{table}\n",
        ]
    return "\n".join(parts).encode()


def word(title: str, methods: str, tables: Sequence[PaperTable]) -> bytes:
    from docx import Document
    from docx.enum.section import WD_ORIENT
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.shared import Inches, Pt

    document = Document()
    document.core_properties.author = document.core_properties.comments = ""
    page = document.sections[0]
    page.left_margin = page.right_margin = Inches(0.8)
    if any(len(table.headings) > 4 for table in tables):
        page.orientation, page.page_width, page.page_height = WD_ORIENT.LANDSCAPE, page.page_height, page.page_width
    document.add_heading(printable(title), 1)
    document.add_paragraph(printable(methods))
    for table in tables:
        document.add_paragraph(printable(table.caption), "Caption").paragraph_format.keep_with_next = True
        made = document.add_table(0, len(table.headings), "Light List")
        for index, line in enumerate((table.headings, *table.lines)):
            for place, (cell, text) in enumerate(zip(made.add_row().cells, line, strict=True)):
                run = (paragraph := cell.paragraphs[0]).add_run(printable(text))
                run.font.size = Pt(9)
                run.bold = not index
                paragraph.paragraph_format.keep_with_next = True
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if place else None
        document.add_paragraph().add_run(printable(table.footnote)).font.size = Pt(8)
    document.save(stream := io.BytesIO())
    return stream.getvalue()
