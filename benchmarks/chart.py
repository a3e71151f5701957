"""The chart in docs/performance.md."""

from .timing import Row


def draw(rows: list[Row], path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    shown = [
        row for row in reversed(rows) if row.target and not row.at_most and row.unit != "CPU ms"
    ]
    names = [f"{row.work}, beside {row.beside}" for row in shown]
    layout = ConstrainedLayoutEngine(w_pad=0.3)  # a viewer's font may be wider
    figure = Figure(figsize=(8.5, 0.32 * len(shown) + 1), layout=layout)
    axes = figure.subplots()
    bars = axes.barh(names, [row.ratio - 1 for row in shown], left=1, color="#4c78a8")
    for bar, row in zip(bars, shown, strict=True):
        place = row.ratio * 1.08, bar.get_y() + bar.get_height() / 2
        axes.text(*place, f"{row.ratio:.1f}×", va="center")
    axes.set(xscale="log", xlim=(1, 2 * max(row.ratio for row in shown)), xlabel="times better")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
