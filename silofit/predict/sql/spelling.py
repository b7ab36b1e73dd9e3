"""How `names.level_key` compares words, in SQL: in any letter case, spacing and Unicode form.

SQLite's lower() knows only ASCII, and PostgreSQL's depends on its locale. But a query looks only for a few known words,
so it can replace each character that may stand for a part of one of them.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

from silofit.predict.sql.steps import Steps
from silofit.predict.sql.syntax import text
from silofit_common.names import level_key

# All that Python takes for a space. The query holds them once, and the first two survive copying from a terminal.
SPACES = "\u2002\u2003 \u00a0\u1680\u2000\u2001\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
SPACES += "\t\n\r\v\f\x1c\x1d\x1e\x1f\x85\u2028\u2029"
_END_OF_FOLDING = 0x30000  # no character from here on has another case or form
_NESTED_REPLACEMENTS = 10  # SQLite's parser has a small stack


def spaces_in(steps: Steps) -> str:
    return steps.name("spaces", text(SPACES))


def folded(word: str, cased: bool) -> str:
    """Return what the spellings of a word have in common. Accents stand apart from their letters in it."""
    return unicodedata.normalize("NFD", level_key(word, cased))


def folded_cell(steps: Steps, cell: str, words: Sequence[str], cased: bool) -> str:
    """Return a text that equals `folded` of one of the words just where the cell is a spelling of that word."""
    wanted = [folded(word, cased) for word in words]
    whole = "\n".join(wanted)
    letters = set(whole)
    changes = [
        (text(old), text(new))
        for old, new in _foldings(cased).items()
        if letters.issuperset(new) and (new in whole or unicodedata.combining(new[-1]))
    ]
    for first, second in dict.fromkeys(pairwise(whole)):  # two accents on one letter may come in either order
        if 0 < unicodedata.combining(first) < unicodedata.combining(second):
            changes.append((text(second + first), text(first + second)))
    if " " in whole:
        spaces = [f"substr({spaces_in(steps)}, {place}, 1)" for place in range(1, len(SPACES) + 1)]
        changes += [(each, "' '") for each in spaces]
        opens, closes, *_ = spaces  # none is left, so these two can bracket each space, which shows up a run of them
        changes += [("' '", f"{opens} || {closes}"), (f"{closes} || {opens}", "''"), (f"{opens} || {closes}", "' '")]
    for start in range(0, len(changes), _NESTED_REPLACEMENTS):
        for old, new in changes[start : start + _NESTED_REPLACEMENTS]:
            cell = f"replace({cell}, {old}, {new})"
        cell = steps.name("folded", cell)
    return cell


@cache
def _foldings(cased: bool) -> dict[str, str]:
    found = {}
    for each in map(chr, range(_END_OF_FOLDING)):
        plain = unicodedata.normalize("NFD", each if cased else each.casefold())
        if plain != each and not each.isspace():
            found[each] = plain
    return found
