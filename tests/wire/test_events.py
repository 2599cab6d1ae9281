from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tollhouse.wire.events import EventReader

_EVENTS = st.lists(st.lists(st.sampled_from([b"", b"{}", b" a: b"]), min_size=1, max_size=3))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(_EVENTS, st.sampled_from([b"\n", b"\r", b"\r\n"]), st.lists(st.integers(0, 120)))
def test_events_are_the_same_wherever_the_stream_is_cut(events, end, cuts):
    blocks = (
        [*(b"data: " + line for line in each), b"id: 1", b"", b": ping", b""] for each in events
    )
    stream = b"\xef\xbb\xbf" + b"".join(line + end for block in blocks for line in block)
    reader, edges = EventReader(), [0, *sorted(cuts), None]
    read = [data for start, stop in pairwise(edges) for data in reader.feed(stream[start:stop])]
    assert read == [b"\n".join(lines) for lines in events]
    assert reader.held_bytes == (0 if events else 3)
