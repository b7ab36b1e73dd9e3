"""The command that writes a stored model for another system: `export`."""

import sys
from pathlib import Path

import click

from silofit.cli import options as shared
from silofit_common.console import printable, say
from silofit_common.errors import InputError


@click.command(short_help="Print a model as a SQL query.")
@click.argument("model_path", metavar="MODEL", type=shared.PATH)
@click.option("--sql", "table", metavar="TABLE", required=True, help="The table or view to score. It is one name.")
@click.option("--schema", metavar="NAME", help="The schema that holds the table.")
@click.option("--site", metavar="NAME", help="Use this site's intercept, for a model with site effects.")
def export(model_path: Path, table: str, schema: str | None, site: str | None) -> None:
    """Print one SELECT that gives each row of TABLE its `prediction`, in SQLite and in PostgreSQL."""
    from silofit.predict.columns import Asked
    from silofit.predict.prediction import Scorer
    from silofit.predict.sql.query import to_sql
    from silofit_common.results.loading import load_model

    model = load_model(model_path)
    query = to_sql(model, table, site, schema)
    if sys.stdout.isatty() and any(printable(each) != each and not each.isspace() for each in set(query)):
        raise InputError("A name or a level has a character that a terminal cannot show. Add > query.sql.")
    for doubt in Scorer(model, Asked(site)).doubts():
        say(doubt)
    if "." in table and schema is None:
        say(f"'{table}' is taken as the name of one table. If its first part is a schema, give that with --schema.")
    print(query, flush=True)
