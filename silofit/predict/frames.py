"""Data frames on their way in and out. pandas and polars are both optional."""

import sys
from typing import Any

from silofit_common.errors import InputError


def readable(data: Any) -> Any:
    """Return a polars frame as an Arrow table of the types that a site reads. Anything else stays as it is."""
    polars = sys.modules.get("polars")  # whoever has such a frame has imported it
    if polars is None or not isinstance(data, polars.DataFrame | polars.LazyFrame):
        return data
    import pyarrow as pa

    def array_of(cells: Any) -> Any:
        if cells.dtype == polars.Object:
            return pa.array([None if each is None else str(each) for each in cells], pa.string())
        if cells.dtype == polars.Categorical:  # its levels have no order, though those of an Enum have
            return array_of(cells.cast(polars.String)).dictionary_encode()
        if str(cells.dtype).endswith("Int128"):  # Arrow has no such type
            cells = cells.cast(polars.String)
        return cells.to_arrow(compat_level=polars.CompatLevel.oldest())

    frame = data.collect() if isinstance(data, polars.LazyFrame) else data
    return pa.table({cells.name: array_of(cells) for cells in frame.iter_columns()})


def data_frame(data: Any, **options: Any) -> Any:
    try:
        import pandas
    except ImportError:
        raise InputError("This result is a data frame, so it needs pandas: pip install pandas.") from None
    return pandas.DataFrame(data, **options)
