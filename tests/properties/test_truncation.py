import re

from hypothesis import given
from hypothesis import strategies as st

from executor.engine.report.output import Output

texts = st.lists(st.text("aé北😀\n", max_size=60), max_size=12)
limits = st.integers(1, 300)


def kept(chunks, limit, shown=10**9):
    output = Output(limit)
    for chunk in chunks:
        output.add(chunk)
    return output.text(shown)


@given(st.lists(st.binary(max_size=100), max_size=12), limits, limits)
def test_any_bytes_become_valid_text_within_the_limit(chunks, limit, shown):
    text, cut = kept(chunks, limit, shown)
    assert len(text.decode().encode()) <= min(limit, shown)
    assert cut == (text.decode() != b"".join(chunks).decode(errors="replace"))


@given(texts, limits, st.integers(1, 7))
def test_both_ends_are_kept_and_the_gap_is_counted(parts, limit, step):
    whole = "".join(parts).encode()
    text, cut = kept([whole[at : at + step] for at in range(0, len(whole), step)], limit)
    assert cut == (len(whole) > limit)
    if gap := re.search(rb"\n\[\.\.\. (\d+) bytes left out \.\.\.\]\n", text):
        head, tail = text[: gap.start()], text[gap.end() :]
        assert whole.startswith(head) and whole.endswith(tail)
        assert len(head) + int(gap[1]) + len(tail) == len(whole)
    else:
        assert whole.startswith(text) and (not cut or limit < 40)
