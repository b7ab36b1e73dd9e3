"""The table of job options in docs/options.md. `python -m silofit.cli.reference` prints it."""

from silofit.cli.options import REPEATED, default_text, metavar
from silofit_common.spec.options import WRITTEN, flag


def options_table() -> str:
    lines = ["| Option | Default | Meaning |", "|---|---|---|"]
    for name, field in WRITTEN.items():
        usage = f"{flag(name)} {metavar(field)}{'...' * (name in REPEATED)}".strip().replace("|", "\\|")
        lines.append(
            f"| `{usage}` | {'required' if field.is_required() else default_text(field)} | {field.description} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(options_table())
