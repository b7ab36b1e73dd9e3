"""Reading a stored result. Its kind is looked up here, and one that this release does not know is refused."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from silofit_common.errors import InputError, first_problem
from silofit_common.files import FINISHED_FILES, read_text
from silofit_common.migrations.formats import (
    CURVES_FORMAT,
    DESCRIPTION_FORMAT,
    MODEL_FORMAT,
    RATES_FORMAT,
    VALIDATION_FORMAT,
    versioned,
)
from silofit_common.migrations.results import current_curves, current_description, current_model, current_validation
from silofit_common.results.curves import Curves
from silofit_common.results.description import Description
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel
from silofit_common.results.ordinal import OrdinalModel
from silofit_common.results.other_models import AdaptedModel, TransferModel, VerticalModel
from silofit_common.results.rates import RateTable
from silofit_common.results.result import Result
from silofit_common.results.survival import CoxModel, FineGrayModel, FlexibleModel
from silofit_common.results.validation import ValidationResult

MODEL_KINDS: dict[str, type[ModelFile]] = {
    "regression": ModelFile,
    "vertical": VerticalModel,
    "transfer": TransferModel,
    "adapted": AdaptedModel,
    "cox": CoxModel,
    "fine-gray": FineGrayModel,
    "flexible": FlexibleModel,
    "ordinal": OrdinalModel,
    "multinomial": MultinomialModel,
}
Kind = TypeVar("Kind", bound=Result)


def parse_model(text: str | bytes, origin: str) -> ModelFile:
    return _of_its_kind(current_model(versioned(text, origin, "model", MODEL_FORMAT)), MODEL_KINDS, origin, "model")


def load_model(path: Path | str) -> ModelFile:
    """Read a model.json, or the one in a run's folder."""
    path = Path(path) / ModelFile.file_name if Path(path).is_dir() else Path(path)
    return parse_model(read_text(path), str(path))


def load_description(path: Path) -> Description:
    stored = current_description(versioned(read_text(path), str(path), "description", DESCRIPTION_FORMAT))
    return _of_its_kind(stored, {"description": Description}, str(path), "description")


def load_result(folder: Path) -> Result:
    if (curves := folder / Curves.file_name).exists():
        stored = versioned(read_text(curves), str(curves), "set of curves", CURVES_FORMAT)
        try:
            stored = current_curves(stored)
        except (LookupError, TypeError):
            raise InputError(f"{curves} is not a whole silofit set of curves.") from None
        return _of_its_kind(stored, {"curves": Curves}, str(curves), "set of curves")
    if (validation := folder / ValidationResult.file_name).exists():
        stored = versioned(read_text(validation), str(validation), "validation", VALIDATION_FORMAT)
        return _of_its_kind(current_validation(stored), {"validation": ValidationResult}, str(validation), "validation")
    if (rates := folder / RateTable.file_name).exists():
        stored = versioned(read_text(rates), str(rates), "table of rates", RATES_FORMAT)
        return _of_its_kind(stored, {"rates": RateTable}, str(rates), "table of rates")
    description = folder / Description.file_name
    return load_description(description) if description.exists() else load_model(folder / ModelFile.file_name)


def results_of_kind(kind: type[Kind], results: Mapping[str, Result]) -> dict[str, Kind]:
    return {name: result for name, result in results.items() if isinstance(result, kind)}


def as_kind(kind: type[Kind], result: Result, otherwise: str) -> Kind:
    """Return the result, if it is of this kind. `otherwise` is the message if it is not."""
    if not isinstance(result, kind):
        raise InputError(otherwise)
    return result


def _of_its_kind(stored: dict[str, Any], kinds: Mapping[str, type[Kind]], origin: str, noun: str) -> Kind:
    kind = stored.get("kind")
    if not isinstance(kind, str) or kind not in kinds:
        raise InputError(f"{origin} is a {noun} of the kind {str(kind)[:60]!r}, which this silofit does not know.")
    try:
        return kinds[kind].model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{origin} is not a whole silofit {noun} ({first_problem(error)}).") from None


def finished_results(folder: Path, names: Iterable[str]) -> dict[str, Result]:
    """Return the results of those analyses of a study that have finished."""
    finished = (name for name in names if any((folder / name / each).exists() for each in FINISHED_FILES))
    return {name: load_result(folder / name) for name in finished}
