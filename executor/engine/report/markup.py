"""The text of HTML and Markdown, without scripts, styles or embedded data.

The input is hostile. Each pattern takes linear time, which `html.parser` does not promise.
"""

import html
import re

_UNSEEN = re.compile(
    r"<(script|style|svg|template|audio|video)\b.*?(?:</\1\s*+>|\Z)|<!--.*?(?:-->|\Z)",
    re.DOTALL | re.I,
)
_TAG = re.compile(r"<(?:(/?\w++)|[!?])[^<>]*+(?:>|\Z)")
_EMBEDDED = re.compile(r"(data:[\w/.+-]{0,80}+;base64,)[\w+/=]*+")
_ENTITY = re.compile(r"&#?\w{1,32};")
_BLOCKS = "br div p li tr table caption pre hr h1 h2 h3 h4 h5 h6 dt dd ul ol section summary"
_BREAKS = {name: "\n" for block in _BLOCKS.split() for name in (block, f"/{block}")}
_BREAKS |= {"/td": " | ", "/th": " | "}


def text_of_html(page: str) -> str:
    page = _UNSEEN.sub("", page)
    if "<pre" not in page:
        page = " ".join(page.split())
    page = _TAG.sub(lambda tag: _BREAKS.get((tag[1] or "").lower(), ""), page)
    page = _ENTITY.sub(lambda entity: html.unescape(entity[0]), page)
    lines = (" ".join(line.split()).removesuffix("|").rstrip() for line in page.split("\n"))
    return without_data("\n".join(filter(None, lines)))


def without_data(text: str) -> str:
    return _EMBEDDED.sub(r"\1...", text)
