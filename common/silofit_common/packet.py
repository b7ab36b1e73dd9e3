"""Typed values on the wire: validated JSON, with arrays and bytes carried beside it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationInfo,
)

from silofit_common.arrays import Floats


def put_blob(value: bytes, info: SerializationInfo) -> int:
    blobs: Any = info.context
    for index, earlier in enumerate(blobs):
        if earlier is value:  # such as the plan of several requests that travel together
            return index
    blobs.append(value)
    return len(blobs) - 1


def take_blob(value: object, info: ValidationInfo) -> bytes:
    if isinstance(value, bytes):
        return value
    blobs: Any = info.context
    if not isinstance(value, int) or not 0 <= value < len(blobs or ()):
        raise ValueError("refers to bytes that were not sent")
    return bytes(blobs[value])


def _put_array(value: Floats, info: SerializationInfo) -> Any:
    if info.context is None:
        return value.tolist()
    return {"blob": put_blob(value.astype("<f8", copy=False).tobytes(), info), "shape": value.shape}


def _take_array(value: Any, info: ValidationInfo) -> Floats:
    try:
        if isinstance(value, dict):
            value = np.frombuffer(take_blob(value["blob"], info), "<f8").reshape(value["shape"])
        array = np.asarray(value, dtype=np.float64)
    except (KeyError, TypeError):
        raise ValueError("is not an array") from None
    if not np.isfinite(array).all():
        raise ValueError("holds a value that is not finite")
    return array


Blob = Annotated[bytes, PlainValidator(take_blob), PlainSerializer(put_blob)]
Array = Annotated[Floats, PlainValidator(_take_array), PlainSerializer(_put_array)]
Count = Annotated[int, Field(ge=0, le=10**15)]


class Packet(BaseModel):
    """A field of `bytes` goes into the JSON, which is quicker than a Blob for many short ones."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

    leaves_out_none: ClassVar[bool] = False  # where every field that may be None is so by default

    def pack(self) -> list[bytes]:
        blobs: list[bytes] = []
        return [self.model_dump_json(context=blobs, exclude_none=self.leaves_out_none).encode(), *blobs]

    @classmethod
    def unpack(cls, parts: Sequence[bytes]) -> Self:
        """Raises ValueError if the parts are not a valid packet of this type."""
        return cls.model_validate_json(parts[0], context=parts[1:])

    def but(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed."""
        return type(self)(**({name: getattr(self, name) for name in type(self).model_fields} | changes))

    def in_the_log(self) -> dict[str, Any]:
        """Return what a site's audit log shows of it, where it is a field of a request. By default, nothing."""
        return {}


def sent_by_kind(base: type[Packet], kinds: Mapping[str, Any], noun: str) -> tuple[PlainValidator, PlainSerializer]:
    """Annotations for a field that may hold any registered subclass of `base`. It travels with the name of its kind.

    Only a name travels, so the receiver runs no code that was not installed there.
    """

    def read(value: Any) -> Any:
        if isinstance(value, base):
            return value
        fields = dict(value) if isinstance(value, dict) else {}
        kind = fields.pop("kind", None)
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(f"is no kind of {noun} that is installed here")
        return kinds[kind].model_validate(fields)

    def write(value: Any) -> dict[str, Any]:
        return {"kind": value.kind, **value.model_dump(mode="json")}

    return PlainValidator(read), PlainSerializer(write)
