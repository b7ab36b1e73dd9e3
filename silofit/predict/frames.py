"""Results as pandas data frames. pandas is optional."""

from typing import Any

from silofit_common.errors import InputError


def data_frame(data: Any, **options: Any) -> Any:
    try:
        import pandas
    except ImportError:
        raise InputError("This result is a data frame, so it needs pandas: pip install pandas.") from None
    return pandas.DataFrame(data, **options)
