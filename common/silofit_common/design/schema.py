"""What a column is: as one site stores it, and as all the sites of an analysis have settled it."""

from typing import Annotated, Literal

from pydantic import Field

from silofit_common.design.selection import Levels
from silofit_common.fields import Label
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import key
from silofit_common.packet import Packet

# A "category" holds numbers that its file marks as levels. A "labelled" column has a word for each of its codes.
ColumnKind = Literal["number", "text", "category", "labelled", "date", "empty"]
CATEGORY_KINDS = ("text", "category", "labelled")
Codes = Annotated[dict[Label, float], Field(max_length=MAX_LEVELS)]  # by value label


class Vocabulary(Packet):
    """A column at one site, before the analysis recodes it. It holds only the levels that many people have there."""

    kind: ColumnKind
    levels: Levels = ()
    codes: Codes = {}


class ColumnSchema(Packet):
    """A model keeps this for each column that it was fitted on, and reads new tables through it."""

    type: Literal["number", "words", "date"]
    levels: Levels = ()  # the common ones, before the analysis recodes them
    codes: Codes = {}  # only if all the sites agree on them
    as_spelled: bool = False  # 0389 is not 389


def clashing_label(one: Codes, other: Codes) -> str | None:
    """Return a label of the first coding that the second gives another code, or whose code it labels otherwise."""
    codes = {key(label): code for label, code in other.items()}
    for label, code in one.items():
        if codes.get(key(label), code) != code or (key(label) not in codes and code in codes.values()):
            return label
    return None
