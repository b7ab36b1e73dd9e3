"""Policy files from before version 0.2."""

from pathlib import Path
from typing import Any

from silofit_common.console import Say


def current_policy(rules: dict[str, Any], path: Path, note: Say) -> dict[str, Any]:
    if rules.get("disclosure") != "warn":
        return rules
    note(
        f'{path} says disclosure = "warn", which answered jobs that reveal people. It now counts as "refuse". '
        'Write "refuse" there, or "ignore" for a simulation.'
    )
    return rules | {"disclosure": "refuse"}
