"""From text to an untyped tree, with R's precedence. Nothing here or after it evaluates text."""

import re
import unicodedata
from dataclasses import dataclass, replace

from silofit_common.errors import InputError
from silofit_common.names import tidy

MAX_CHARS = 20_000
MAX_DEPTH = 30
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?(?![\w.]))
      | (?P<name>(?:[^\W\d]|\.)[\w.]*) | (?P<quoted>`(?:[^`]|``)+`) | (?P<text>"[^"]*"|'[^']*')
      | (?P<mark>%in%|\*\*|&&|\|\||[<>=!]=|[-+*/^:~<>!&|(),=]) | (?P<end>\Z)""",
    re.VERBOSE,
)
_SPACE = re.compile(r"\s*")

_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.]*")
_RESERVED_WORDS = ("TRUE", "FALSE", "Inf", "NA")
_SAME = {"**": "^", "&&": "&"}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_BINDING = {"~": 1, "|": 2, "||": 2, "&": 3, "+": 6, "-": 6, "*": 7, "/": 7, "%in%": 8, ":": 9, "^": 11}
_BINDING |= dict.fromkeys(COMPARISONS, 5)
_PREFIX = {"!": 4, "-": 10, "+": 10}


@dataclass(frozen=True)
class Text:
    option: str  # such as --formula
    whole: str

    def error(self, at: int, problem: str) -> InputError:
        start = max(at - 50, 0)
        shown = re.sub(r"\s", " ", self.whole[start : at + 40])
        return InputError(f"{self.option}: {problem}\n  {shown}\n  {' ' * (at - start)}^")


@dataclass(frozen=True)
class Node:
    """A `chain` holds operands of one precedence, with the mark before each in `marks`. So a long sum is not deep."""

    kind: str  # number, name, quoted, text, call, prefix, chain or group
    value: str
    source: Text
    start: int
    end: int
    args: tuple["Node", ...] = ()
    marks: tuple[str, ...] = ()  # of a call: the name of each argument, or ""

    @property
    def typed(self) -> str:
        return self.value if self.kind == "quoted" else tidy(self.source.whole[self.start : self.end])

    @property
    def bare(self) -> "Node":
        return self.args[0].bare if self.kind == "group" else self

    def calls(self, *names: str) -> bool:
        return self.kind == "call" and self.value in names

    def error(self, problem: str) -> InputError:
        return self.source.error(self.start, problem)

    def arguments(self, *names: str, needed: int = 1) -> dict[str, "Node"]:
        """Matched as R does: by name, and then the rest in order."""
        given = {mark: node for mark, node in zip(self.marks, self.args, strict=True) if mark}
        free = [name for name in names if name not in given]
        unnamed = [node for mark, node in zip(self.marks, self.args, strict=True) if not mark]
        found = given | dict(zip(free, unnamed, strict=False))
        if len(found) < len(self.args) or not set(names[:needed]) <= found.keys() <= set(names):
            raise self.error(f"{self.value}() takes {', '.join(names)}.")
        return found


class _Parser:
    def __init__(self, source: Text) -> None:
        self.source = source
        # Hindi and Thai write vowels as marks, which Python's \w does not match. For finding tokens they are letters.
        self._with_plain_letters = "".join("a" if unicodedata.category(c)[0] == "M" else c for c in source.whole)
        self.token = Node("", "", source, 0, 0)
        self.advance()

    def advance(self) -> Node:
        """Go on to the next token, and return the one that is left."""
        left = self.token
        text = self.source.whole
        start = space.end() if (space := _SPACE.match(text, left.end)) else left.end
        if not (found := _TOKEN.match(self._with_plain_letters, start)):
            problem = "this quote is not closed." if text[start] in "\"'`" else None
            raise self.source.error(start, problem or "this is not allowed. Put an unusual name in `backticks`.")
        kind = str(found.lastgroup)
        typed = text[start : found.end()]
        value = typed[1:-1] if kind in ("quoted", "text") else _SAME.get(typed, typed)
        self.token = Node(
            kind, value.replace("``", "`") if kind == "quoted" else value, self.source, start, found.end()
        )
        return left

    @property
    def mark(self) -> str:
        return self.token.value if self.token.kind == "mark" else ""

    def expect(self, mark: str, wanted: str) -> Node:
        if self.mark != mark or (not mark and self.token.kind != "end"):
            hint = " To compare, write ==." if self.mark == "=" else ""
            hint = " Put a name with spaces in `backticks`." if self.token.kind == "name" else hint
            hint = " Write & for and, and | for or." if self.token.value.lower() in ("and", "or") else hint
            raise self.token.error(f"expected {wanted}.{hint}")
        return self.advance()

    def expression(self, weakest: int, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self.token.error(f"this is nested more than {MAX_DEPTH} deep.")
        node = self.operand(depth)
        while (binding := _BINDING.get(self.mark, 0)) >= weakest:
            args = [node]
            marks = [""]
            while _BINDING.get(self.mark) == binding:
                marks.append(self.advance().value)
                args.append(self.expression(_PREFIX["-"] if marks[-1] == "^" else binding + 1, depth + 1))
            node = Node("chain", marks[1], self.source, node.start, args[-1].end, tuple(args), tuple(marks))
        return node

    def operand(self, depth: int) -> Node:
        if self.mark in _PREFIX:
            first = self.advance()
            inner = self.expression(_PREFIX[first.value], depth + 1)
            return replace(first, kind="prefix", end=inner.end, args=(inner,))
        if self.mark == "(":
            first = self.advance()
            inner = self.expression(2, depth + 1)
            return replace(first, kind="group", end=self.expect(")", "a closing bracket").end, args=(inner,))
        if self.token.kind in ("mark", "end"):
            raise self.token.error("expected a column, a number or a function.")
        first = self.advance()
        return self.call(first, depth) if first.kind == "name" and self.mark == "(" else first

    def call(self, name: Node, depth: int) -> Node:
        args = list[Node]()
        marks = list[str]()
        self.advance()
        while self.mark != ")":
            if args:
                self.expect(",", "a comma or a closing bracket")
            node = self.expression(2, depth + 1)
            mark = ""
            if node.kind == "name" and self.mark == "=":
                self.advance()
                node, mark = self.expression(2, depth + 1), node.value
            args.append(node)
            marks.append(mark)
        return replace(name, kind="call", end=self.advance().end, args=tuple(args), marks=tuple(marks))


def quoted(column: str) -> str:
    """Return a column's name as a formula must spell it."""
    if _PLAIN_NAME.fullmatch(column) and column not in _RESERVED_WORDS:
        return column
    return "`" + column.replace("`", "``") + "`"


def check_length(option: str, text: str) -> None:
    if len(text) > MAX_CHARS:
        raise InputError(f"{option} has {len(text):,} characters, and the limit is {MAX_CHARS:,}.")


def parse(option: str, text: str) -> Node:
    parser = _Parser(Text(option, unicodedata.normalize("NFC", text)))
    node = parser.expression(1, 0)
    parser.expect("", "an operator, or the end")
    return node
