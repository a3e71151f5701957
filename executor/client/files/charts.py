"""Makes a web page of a Plotly figure. The figure is untrusted, and stays data in the page."""

import base64
import hashlib
from importlib.util import find_spec
from pathlib import Path

PLOTLY = "application/vnd.plotly.v1+json"

_HOST = "https://cdn.plot.ly"
_HOSTED_LIBRARY = f"{_HOST}/plotly-4.4.0.min.js"
_HOSTED_DIGEST = "sha256-SykJdFShghKpPIB5RvR1cUu8GMVMraiuBiWJFWMwAT8="
_DRAW = (
    'const { data, layout, frames } = JSON.parse(document.getElementById("figure").textContent);'
    'Plotly.newPlot("chart", { data, layout, frames, config: { responsive: true } });'
)


def page(figure: bytes) -> bytes:
    """The page holds plotly.js if this machine has plotly, and otherwise loads it from its CDN."""
    if library := _installed_library():
        allowed, tag = f"'{_digest(library)}'", f"<script>{library}</script>"
    else:
        allowed = _HOSTED_LIBRARY
        tag = f'<script src="{allowed}" integrity="{_HOSTED_DIGEST}" crossorigin></script>'
    # A figure can name pictures and map tiles by URL, which would carry the sandbox's data out.
    # WebGL traces need eval, and geographic ones the outlines on Plotly's host.
    policy = (
        f"default-src 'none'; script-src {allowed} '{_digest(_DRAW)}' 'unsafe-eval'; "
        "style-src 'unsafe-inline'; img-src data: blob:; worker-src blob:; "
        f"connect-src {_HOST} data: blob:; base-uri 'none'; form-action 'none'"
    )
    # Only "<" can end a script element early, and in JSON it occurs only within strings.
    data = figure.decode(errors="replace").replace("<", "\\u003c")
    return (
        '<!doctype html>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<title>Chart</title>\n<div id="chart" style="height: 96vh"></div>\n'
        f'<script id="figure" type="application/json">{data}</script>\n'
        f"{tag}\n<script>{_DRAW}</script>\n"
    ).encode()


def _installed_library() -> str | None:
    # Found and not imported: a plotly.py in the working directory may have come from a sandbox.
    spec = find_spec("plotly")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, "package_data", "plotly.min.js")).is_file():
            return path.read_text("utf-8")
    return None


def _digest(script: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"
