import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.guest.protocol import wire

frames = st.lists(
    st.tuples(st.sampled_from(wire.Kind), st.lists(st.binary(max_size=40), max_size=5))
)
cuts = st.lists(st.integers(0, 600))


def decode(data, cut_at, limit=1000):
    decoder, edges = wire.Decoder(limit), [0, *sorted(cut_at), len(data) + 600]
    return [frame for a, b in itertools.pairwise(edges) for frame in decoder.feed(data[a:b])]


def encode(some):
    return b"".join(wire.encode(kind, *fields) for kind, fields in some)


@given(frames, cuts)
def test_frames_survive_any_cutting(sent, cut_at):
    assert decode(encode(sent), cut_at) == sent


@given(frames, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4), cuts)
def test_damage_is_refused_or_decodes_to_what_was_written(sent, damage, cut_at):
    data = bytearray(encode(sent) + b"\0")
    for at, byte in damage:
        data[at % len(data)] = byte
    try:
        decoded = decode(bytes(data), cut_at)
    except wire.FrameError:
        return
    assert data.startswith(encode(decoded))
    assert len(data) - len(encode(decoded)) < 1000 + 5  # all that the decoder still holds


@pytest.mark.parametrize(
    "data",
    [
        wire.encode(wire.Kind.RESULT, bytes(1000))[:5],  # refused at its header
        wire.encode(wire.Kind.DISPLAY, *[b""] * 65),
        b"\x15\x02\x00\x00\x00ab",  # too short for a field's length
        b"\x15\x04\x00\x00\x00\x01\x00\x00\x00x",  # a field that runs into the next frame
    ],
)
def test_malformed_frames_are_refused(data):
    with pytest.raises(wire.FrameError):
        decode(data, [])
