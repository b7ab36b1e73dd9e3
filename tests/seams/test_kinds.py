import ast
import re
from typing import get_args

from silofit_common.job import Job
from silofit_common.losses import LOSSES
from support.tables import ROOT


def test_at_most_four_files_compare_a_loss_a_strategy_or_a_mode_with_its_name():
    names = {
        *LOSSES,
        *(name for option in ("strategy", "mode") for name in get_args(Job.model_fields[option].annotation)),
    }
    files = [path for folder in ("silofit", "server", "client", "common") for path in (ROOT / folder).rglob("*.py")]
    comparing = [
        path.name
        for path in files
        if any(
            isinstance(inner, ast.Constant) and inner.value in names
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Compare | ast.Match)
            for inner in ast.walk(node)
        )
    ]
    comparing += [path.name for path in (ROOT / "server").rglob("*.j2") if re.search(r"\.mode\b", path.read_text())]
    assert 0 < len(comparing) <= 4, comparing
