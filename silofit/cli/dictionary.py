"""`silofit dictionary`"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.launch.process import settle_arrow
from silofit_common.console import say
from silofit_common.errors import InputError


@click.command(short_help="Write a data dictionary from a sample table.")
@click.argument("file", type=shared.PATH)
@click.option("--out", type=shared.PATH, metavar="TOML", help="Default: standard output.")
@click.option("--overwrite", is_flag=True, help="Replace the file in --out.")
@click.option("--categorical", default="", metavar="A,B", help="Treat these as categories too.")
@click.option("--keep-case", default="", metavar="A,B", help="Categories in which letter case counts.")
@click.option("--na", multiple=True, metavar="COLUMN=VALUE", help="A code that means missing. Repeatable.")
@shared.recode_option
@shared.read_options
def dictionary(file: Path, out: Path | None, **options: Any) -> None:
    """Write FILE's columns, types, ranges and levels, for every site to hold its own file to with --dictionary."""
    from silofit_client.tables.dictionary import Dictionary
    from silofit_client.tables.reading import Source
    from silofit_common.design.selection import Cleaning
    from silofit_common.files import write_atomically

    settle_arrow()
    if out and out.exists() and not options["overwrite"]:
        raise InputError(f"{out} exists. Choose another --out, or replace it with --overwrite.")
    source = Source(file, shared.reading_from(options))
    table = source.clean(source.read(), Cleaning(keep_case=tuple(options["keep_case"].split(","))), options["na"])
    for column in table.columns.values():
        if column.problem:
            raise InputError(f"{file}, column '{column.name}': {column.problem}")
        merges = column.kind == "text" and column.distinct() <= 1000 and column.categories.merged
        for remark in (
            *column.remarks,
            *["spellings in another letter case merge, unless under --keep-case"] * bool(merges),
        ):
            say(f"Column '{column.name}': {remark}.")
    categories = filter(None, map(str.strip, options["categorical"].split(",")))
    text = Dictionary.of(
        table.changed({name: replace(table[name], typed_category=True) for name in categories})
    ).to_toml()
    if out is None:
        return click.echo(text, nl=False)
    write_atomically(out, text.encode())
    return say(f"Wrote {out}. Fill in the units, and read it through before you pass it on.")
