"""Tables as Word and LaTeX documents. Whatever a cell holds stays text."""

import io
from collections.abc import Sequence
from dataclasses import replace

from silofit_common.console import printable
from silofit_server.report.paper import INDENT, PaperTable

LETTERS_ACROSS = 100  # of small type, on a page
_GREEK = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
_SYMBOLS = {
    **{
        chr(ord("α") + place): name if name == "o" else f"\\{name}"
        for place, name in enumerate(f"{_GREEK} upsilon varphi chi psi omega".split())
    },
    **dict(
        zip(
            "ΓΔΘΛΞΠΣΦΨΩ",
            [r"\Gamma", r"\Delta", r"\Theta", r"\Lambda", r"\Xi", r"\Pi", r"\Sigma", r"\Phi", r"\Psi", r"\Omega"],
            strict=True,
        )
    ),
    **dict(
        zip(
            "≥≤≠≈×±−→∞µ",
            [r"\geq", r"\leq", r"\neq", r"\approx", r"\times", r"\pm", r"-", r"\rightarrow", r"\infty", r"\mu"],
            strict=True,
        )
    ),
    **{chr(ord("₀") + digit): f"_{digit}" for digit in range(10)},
}
# Any other character that pdflatex has no shape for is set as its number, so that the document still compiles.
_PREAMBLE = r"""% Needs \usepackage[T1]{fontenc} and \usepackage{array,booktabs,longtable}.
\providecommand{\silofitchar}[2]{\ifdefined\Umathchar#1\else\ifcsname u8:\detokenize{#1}\endcsname#1\else[U+#2]\fi\fi}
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
    "\n": " ",
    "–": "--",
    "²": r"\textsuperscript{2}",
    **{mark: f"${name}$" for mark, name in _SYMBOLS.items()},
}


def _latex(text: str) -> str:
    def spelled(mark: str) -> str:
        return _LATEX.get(mark, mark if mark.isascii() else rf"\silofitchar{{{mark}}}{{{ord(mark):04X}}}")

    return r"\quad " * text.startswith(INDENT) + "".join(map(spelled, printable(text.strip())))


def latex(tables: Sequence[PaperTable]) -> bytes:
    """For \\input. A long table runs over several pages, and a wide one is cut into parts."""
    parts = [_PREAMBLE]
    for table in (part for each in tables for part in each.in_parts(LETTERS_ACROSS)):
        heading, *lines = (" & ".join(map(_latex, line)) + r" \\" for line in (table.headings, *table.lines))
        room = max(sum(table.widths), LETTERS_ACROSS * 3 // 4)
        columns = "".join(
            rf">{{\{'raggedleft' if place else 'raggedright'}\arraybackslash}}"
            rf"p{{\dimexpr{width / room - 0.0005:.3f}\linewidth-2\tabcolsep}}"
            for place, width in enumerate(table.widths)
        )
        parts += [
            r"\begingroup\footnotesize\setlength{\tabcolsep}{3pt}\setlength{\LTcapwidth}{\linewidth}",
            rf"\begin{{longtable}}{{{columns}}}",
            rf"\caption{{{_latex(table.caption)}}}\\",
            *(r"\toprule", heading, r"\midrule\endfirsthead", r"\toprule", heading, r"\midrule\endhead"),
            *(*lines, r"\bottomrule", r"\end{longtable}"),
            rf"\noindent {_latex(table.footnote)}\par\bigskip\endgroup" + "\n",
        ]
    return "\n".join(parts).encode()


def word(title: str, methods: Sequence[str], tables: Sequence[PaperTable]) -> bytes:
    from docx import Document
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.shared import Inches, Pt

    document = Document()
    document.core_properties.author = document.core_properties.comments = ""
    page = document.sections[0]
    page.left_margin = page.right_margin = Inches(0.7)
    document.add_heading(printable(title), 1)
    for text in methods:
        document.add_paragraph(printable(text))
    numbered = (replace(each, caption=f"Table {number}. {each.caption}") for number, each in enumerate(tables, 1))
    for table in (part for each in numbered for part in each.in_parts(LETTERS_ACROSS + 25)):
        document.add_paragraph(printable(table.caption), "Caption").paragraph_format.keep_with_next = True
        made = document.add_table(0, len(table.headings), "Light List")
        made.autofit = False
        for column, width in zip(made.columns, table.widths, strict=True):
            column.width = Inches(7.1 * width / max(sum(table.widths), LETTERS_ACROSS))
        for index, line in enumerate((table.headings, *table.lines)):
            for place, (cell, text) in enumerate(zip(made.add_row().cells, line, strict=True)):
                run = (paragraph := cell.paragraphs[0]).add_run(printable(text))
                run.font.size = Pt(8)
                run.bold = not index
                paragraph.paragraph_format.keep_with_next = index < 30
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if place else None
        document.add_paragraph().add_run(printable(table.footnote)).font.size = Pt(8)
    document.save(stream := io.BytesIO())
    return stream.getvalue()
