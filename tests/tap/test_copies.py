"""The relay's copies become messages again, however the stream is cut and when some of it is lost."""

import io
import json
import marshal
import zlib
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from crux_local.tap import copies, messages
from crux_local.tap.messages import UNREAD, MessageReader

SENT = [{"jsonrpc": "2.0", "id": number, "result": {"text": 'é😀\n"id":9}'}} for number in range(3)]
LINES = [json.dumps(each, ensure_ascii=False) for each in SENT]
STREAM = f"Starting {{…}}\r\n\n{LINES[0]}\r\nno newline{LINES[1]}\n[{LINES[2]}]\n".encode()


@given(st.lists(st.integers(0, len(STREAM))))
def test_messages_are_found_however_the_stream_is_cut(cuts):
    noise = []
    reader = MessageReader(on_noise=noise.append)
    pieces = [STREAM[start:end] for start, end in pairwise([0, *sorted(cuts), len(STREAM)])]
    assert [message for piece in pieces for message in reader.read(piece)] == SENT
    assert noise == ["Starting {…}\r", "no newline"]


def test_the_id_of_a_long_message_is_never_that_of_an_inner_object(monkeypatch):
    monkeypatch.setattr(messages, "LONGEST_READ", 2000)
    inner = {"id": 9, "text": "x" * 5000, "last": {"id": 9}}
    reader = MessageReader()
    for message in ({"result": inner, "jsonrpc": "2.0", "id": "a"}, {"jsonrpc": "2.0", "id": "a", "result": inner}):
        assert reader.read(json.dumps(message).encode()) + reader.read(b"\n") == [{"id": "a", UNREAD: True}]


def test_past_the_backlog_traffic_is_dropped_and_the_ending_is_kept(monkeypatch):
    monkeypatch.setattr(copies, "BACKLOG_BYTES", 1)
    batches = [[("client", 1, b"kept")], [("server", 2, b"dropped"), ("exit", 3, 0)]]
    inbox = copies.Inbox(io.BytesIO(b"".join(marshal.dumps(zlib.compress(marshal.dumps(each))) for each in batches)))
    inbox.relay_has_gone.wait()
    assert [kind for batch in iter(inbox.take, None) for kind, _, _ in batch] == ["client", "gap", "exit"]
