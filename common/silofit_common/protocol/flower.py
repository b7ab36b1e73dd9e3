"""The only module that reaches past Flower's public API. A hand-made Grid cannot do without these."""

import hashlib

from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["RUN_ID", "SERVER_NODE", "Run", "address", "begin_run", "from_bytes", "node_id", "to_bytes"]

RUN_ID = 1
SERVER_NODE = 1


def begin_run() -> Run:
    """Flower builds no Message until its process has these ids."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = RUN_ID, SERVER_NODE, 1
    return Run.create_empty(RUN_ID)


def node_id(name: str) -> int:
    """A node id that stays the same when the site reconnects."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + SERVER_NODE + 1


def address(message: Message, message_id: str) -> None:
    """Give a message the id that its reply will quote."""
    message.metadata.__dict__["_message_id"] = message_id


def to_bytes(message: Message) -> bytes:
    return bytes(message_to_proto(message).SerializeToString())


def from_bytes(data: bytes) -> Message:
    """Raises ValueError for anything but a well-formed Message."""
    try:
        return message_from_proto(MessageProto.FromString(data))
    except Exception as error:  # protobuf and Flower raise many types here, and the bytes come from a peer
        raise ValueError("not a Flower message") from error
