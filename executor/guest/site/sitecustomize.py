"""Python loads this at start: in the template, and in each interpreter that the code starts.

Libraries are adjusted as they are imported, so they act the same whether preloaded or not.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Models name these for Chinese, Japanese and Korean labels.
_CJK_NAMES = (
    *("SimHei", "Microsoft YaHei", "WenQuanYi Zen Hei", "WenQuanYi Micro Hei", "Noto Sans CJK SC"),
    *("Arial Unicode MS", "MS Gothic", "IPAexGothic", "Malgun Gothic", "NanumGothic"),
    *("SimSun", "KaiTi", "FangSong", "STHeiti", "STSong", "Heiti SC", "Heiti TC", "PingFang SC"),
    *("Microsoft JhengHei", "Noto Sans CJK TC", "Noto Sans CJK KR", "Source Han Sans SC"),
    *("Noto Sans SC", "Hiragino Sans", "Meiryo", "Yu Gothic", "IPAGothic", "AppleGothic"),
)
_waiting: dict[str, Callable[[Any], None]] = {}


def when_imported(name: str, adjust: Callable[[Any], None]) -> None:
    if name in sys.modules:
        adjust(sys.modules[name])
    else:
        _waiting[name] = adjust


def forget(adjust: Callable[[Any], None]) -> None:
    for name in [name for name, waiting in _waiting.items() if waiting is adjust]:
        del _waiting[name]


class _Watcher:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        # A workspace may hold a module of the same name.
        if spec is None or spec.loader is None or not spec.origin.startswith(_INSTALLED):
            return None
        execute = spec.loader.exec_module

        def execute_and_adjust(module: Any) -> None:
            execute(module)
            if adjust := _waiting.pop(name, None):
                adjust(module)

        spec.loader.exec_module = execute_and_adjust
        return spec


def _adjust_fonts(fonts: Any) -> None:
    said: set[str] = set()

    def is_new(record: Any) -> bool:
        """matplotlib reports a missing font for each label, hundreds of times a plot."""
        new = (message := record.getMessage()) not in said
        said.add(message)
        return new

    fonts._log.addFilter(is_new)
    _add_fallbacks(fonts)


def _add_fallbacks(fonts: Any) -> None:
    """Ends every list of fonts with DejaVu and a CJK font, since styles reset the lists."""
    import dataclasses
    import importlib.util

    package = importlib.util.find_spec("noto_cjk_sans_jp_regular")
    if package is None or package.origin is None:
        return
    path = os.path.join(os.path.dirname(package.origin), "NotoSansCJKjp-Regular.otf")
    manager = fonts.fontManager
    manager.addfont(path)
    added, known = manager.ttflist[-1], {font.name for font in manager.ttflist}
    manager.ttflist += [dataclasses.replace(added, name=n) for n in _CJK_NAMES if n not in known]
    find = manager._find_fonts_by_props
    # The CJK font lacks many accented letters.
    last = [manager.findfont(fonts.FontProperties(["DejaVu Sans"], "normal", "normal", 400)), path]
    manager._find_fonts_by_props = lambda *args, **options: list(
        dict.fromkeys([*find(*args, **options), *last])
    )


def _start_by_fork(multiprocessing: Any) -> None:
    """Any other way to start a process would not find the functions that a cell defines."""
    default = multiprocessing.context._default_context
    default._default_context = default.get_context("fork")


def _cpu_count() -> int:
    """Pools sized by the host's cores would meet the limit on processes."""
    return int(os.environ.get("PYTHON_CPU_COUNT", "1"))


_INSTALLED = (sys.prefix, sys.base_prefix)
sys.meta_path.insert(0, _Watcher)
when_imported("matplotlib.font_manager", _adjust_fonts)
when_imported("multiprocessing", _start_by_fork)
os.cpu_count = _cpu_count
if hasattr(os, "process_cpu_count"):
    os.process_cpu_count = _cpu_count
