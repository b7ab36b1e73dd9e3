"""What the approval and the screening of a study leave for its analyses."""

from dataclasses import dataclass, field

from silofit_common.names import counted


@dataclass(frozen=True)
class Clearance:
    roster: tuple[str, ...]  # without the sites that refused, if the study may go on without them
    guards: bool = False  # every site applies its guards
    any_guards: bool = False
    allow_pairs: bool = True  # every policy takes a masked sum of two sites
    needs_every_site: bool = False
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # by analysis, and then by site
    notes: tuple[str, ...] = ()
    has_room: bool = False  # every site has the memory for several analyses at once

    def in_words(self) -> str:
        lines = [f"The study passes at {counted(len(self.roster), 'site')}. No result was opened."]
        if self.needs_every_site:
            lines.append(
                "Some people are hidden only among the other sites' rows, so every site must stay for every sum."
            )
        if not self.guards:
            lines.append("Some site has switched its guards off, and so passes anything.")
        return " ".join(lines)
