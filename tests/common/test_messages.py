"""The shortcuts for our own messages, against Flower's constructors and serialisation."""

import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common.serde import message_to_proto

from silofit_common.wire import flower
from silofit_common.wire.envelope import parts_of

PARTS = {"request": [b"{}", b"", b"\xff" * 300], "protocol": [b"1"]}


def flowers_own(records, node=7):
    flower.begin_run()
    message = Message(RecordDict(records), node, "train.local", group_id="3")
    flower.address(message, "41")
    return message


def timeless(message):
    return vars(message.metadata) | {"_created_at": 0, "_ttl": 0}


@pytest.mark.parametrize(
    "records",
    [
        {"silofit": ConfigRecord(dict(PARTS))},
        {"silofit": ConfigRecord(dict(PARTS)), "metrics": MetricRecord({"loss": 1.5})},
        {"silofit": ConfigRecord({"request": ["text"]})},
        {"silofit": MetricRecord({"loss": 1.5})},
        {"silofit": ConfigRecord()},
    ],
)
def test_a_message_crosses_the_wire_as_flower_would_send_it(records):
    message = flowers_own(records)
    data = flower.to_bytes(message)
    assert data == message_to_proto(message).SerializeToString()
    arrived = flower.from_bytes(data)
    assert vars(arrived).keys() == vars(message).keys()
    assert vars(arrived.metadata) == vars(message.metadata)
    assert arrived.content == message.content


def test_replies_and_copies_equal_flowers_own():
    asked = flowers_own({"silofit": ConfigRecord(dict(PARTS))})
    ours, theirs = flower.reply(flower.content(PARTS), asked), Message(asked.content, reply_to=asked)
    assert timeless(ours) == timeless(theirs)
    assert ours.content == theirs.content
    assert ours.metadata.created_at + ours.metadata.ttl == pytest.approx(
        theirs.metadata.created_at + theirs.metadata.ttl, rel=0, abs=1e-3
    )
    assert [timeless(each) for each in flower.copies(asked, [8, 9])] == [
        timeless(flowers_own({}, node)) for node in (8, 9)
    ]


@pytest.mark.parametrize("value", [["text"], [], b"bytes", 3])
def test_a_part_that_is_not_a_list_of_bytes_is_refused(value):
    message = flower.from_bytes(flower.to_bytes(flowers_own({"silofit": ConfigRecord({"request": value})})))
    with pytest.raises(ValueError, match="no well-formed silofit record"):
        parts_of(message)
