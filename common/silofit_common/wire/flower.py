"""The only module that reaches past Flower's public API. A hand-made Grid cannot do without these.

Flower checks and converts a message value by value, which costs a small site more than its training. So a message
that holds only our record is built directly, and goes directly to and from the same protobuf.
"""

import hashlib
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity

from silofit_common.limits import MAX_SITES

RUN_ID = 1
SERVER_NODE = 1
RECORD = "silofit"
Parts = dict[str, list[bytes]]

# Metadata keeps each protobuf field in an attribute of the same name, after an underscore.
_ATTRIBUTES = {field: f"_{field.name}" for field in MessageProto().metadata.DESCRIPTOR.fields}
_FIELDS = {name: field.name for field, name in _ATTRIBUTES.items()}
_BLANK = {name: None if field.has_presence else field.default_value for field, name in _ATTRIBUTES.items()}
_BLANK["_delivered_at"] = ""


def begin_run() -> Run:
    """Give this process the ids without which Flower builds no Message, and return the run."""
    TaskIdentity.run_id = RUN_ID
    TaskIdentity.node_id = SERVER_NODE
    TaskIdentity.task_id = 1
    return Run.create_empty(RUN_ID)


@lru_cache(maxsize=MAX_SITES)
def node_id(name: str) -> int:
    """Return a node id that stays the same when the site reconnects."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + SERVER_NODE + 1


def address(message: Message, message_id: str) -> None:
    """Give a message the id that its reply will quote."""
    vars(message.metadata)["_message_id"] = message_id


def config_record(values: Mapping[str, bytes | list[bytes]]) -> ConfigRecord:
    vars(record := ConfigRecord())["_data"] = dict(values)
    return record


def values_in(record: object) -> dict[str, Any]:
    return dict(vars(record)["_data"])


def content(parts: Parts) -> RecordDict:
    vars(records := RecordDict())["_data"] = {RECORD: config_record(parts)}
    return records


def parts_in(message: Message) -> Parts | None:
    """Return the message's parts, or None unless it holds our record, well formed, and nothing else."""
    records = vars(message.content)["_data"] if message.has_content() else {}
    if len(records) != 1 or not isinstance(record := records.get(RECORD), ConfigRecord):
        return None
    parts = values_in(record)
    # A ConfigRecord's lists hold one type, so the first item speaks for the rest.
    sound = all(isinstance(value, list) and value and isinstance(value[0], bytes) for value in parts.values())
    return parts if sound else None


def retyped(message: Message, records: RecordDict, message_type: str) -> Message:
    """Return a message between the same two parties, with other content."""
    return _message(records, vars(message.metadata) | {"_message_type": message_type})


def copies(message: Message, nodes: Iterable[int]) -> list[Message]:
    """Return the same message for each of these nodes."""
    return [_message(message.content, vars(message.metadata) | {"_dst_node_id": node}) for node in nodes]


def reply(records: RecordDict, to: Message) -> Message:
    """Return the same as Message(records, reply_to=to)."""
    asked = vars(to.metadata)
    now = time.time()
    changes = {
        "_message_id": "",
        "_delivered_at": "",
        "_reply_to_message_id": asked["_message_id"],
        "_src_node_id": asked["_dst_node_id"],
        "_dst_node_id": asked["_src_node_id"],
        "_src_task_id": asked["_dst_task_id"],
        "_dst_task_id": asked["_src_task_id"],
        "_created_at": now,
        "_ttl": asked["_created_at"] + asked["_ttl"] - now,
    }
    return _message(records, asked | changes)


def to_bytes(message: Message) -> bytes:
    if not (parts := parts_in(message)):
        return bytes(message_to_proto(message).SerializeToString())
    attributes = vars(message.metadata)
    metadata: Any = {field: attributes[name] for name, field in _FIELDS.items()}
    proto = MessageProto(metadata=metadata)
    items = proto.content.items.add(key=RECORD).config_record.items
    for name, pieces in parts.items():
        items.add(key=name).value.bytes_list.vals.extend(pieces)
    return bytes(proto.SerializeToString())


def from_bytes(data: bytes) -> Message:
    """Decode a Message. Raises ValueError for anything but a well-formed one."""
    try:
        proto = MessageProto.FromString(data)
        records = proto.content.items
        if len(records) == 1 and records[0].key == RECORD and not proto.HasField("error"):
            parts = {item.key: item.value.bytes_list.vals[:] for item in records[0].config_record.items}
            if parts and all(parts.values()):
                sent = {_ATTRIBUTES[field]: value for field, value in proto.metadata.ListFields()}
                return _message(content(parts), _BLANK | sent)
        return message_from_proto(proto)
    except Exception as error:  # protobuf and Flower raise many types here, and the bytes come from a peer
        raise ValueError("not a Flower message") from error


def _message(records: RecordDict, attributes: dict[str, Any]) -> Message:
    message = object.__new__(Message)
    metadata = object.__new__(Metadata)
    vars(metadata).update(attributes)
    vars(message).update(_metadata=metadata, _content=records, _error=None)
    return message
