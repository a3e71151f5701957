"""Python loads this at start: in the template, and in each interpreter that the code starts.

Libraries are adjusted as they are imported, so they act the same whether preloaded or not.
"""

from __future__ import annotations

import os
import sys
from _frozen_importlib_external import SourceFileLoader  # importlib.machinery's, loaded already

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_read_file = SourceFileLoader.get_data


def _read_cached_bytecode(loader: SourceFileLoader, path: str) -> bytes:
    """The server compiles what the environment has no bytecode for: see host/bytecode.py."""
    cached = f"/.executor/bytecode{path}"
    found = cached.endswith(".pyc") and os.access(cached, os.R_OK)
    return _read_file(loader, cached if found else path)


# First, so that every import gains by it.
SourceFileLoader.get_data = _read_cached_bytecode  # type: ignore[assignment,method-assign]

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
    if path := _cjk_font():
        _add_fallback(fonts, path)


def _cjk_font() -> str | None:
    import importlib.util

    package = importlib.util.find_spec("noto_cjk_sans_jp_regular")
    if package is None or package.origin is None:
        return None
    return os.path.join(os.path.dirname(package.origin), "NotoSansCJKjp-Regular.otf")


def _add_fallback(fonts: Any, path: str) -> None:
    """Ends every list of fonts with one that has CJK, since styles and themes reset the lists."""
    from dataclasses import replace

    manager = fonts.fontManager
    manager.addfont(path)
    added, known = manager.ttflist[-1], {font.name for font in manager.ttflist}
    names = [name for name in _CJK_NAMES if name not in known]
    manager.ttflist += [replace(added, name=n, weight=w) for n in names for w in (400, 700)]
    find = manager._find_fonts_by_props

    def find_with_fallback(properties: Any, *args: Any, **options: Any) -> list[Any]:
        found = [font for font in find(properties, *args, **options) if font != path]
        if not found:  # alone, the CJK font misplaces accents and has no bold
            latin = fonts.FontProperties._from_any(properties).copy()
            latin.set_family("DejaVu Sans")
            found = find(latin, *args, **options)
        return [*found, path]

    manager._find_fonts_by_props = find_with_fallback


def _adjust_mathtext(mathtext: Any) -> None:
    """A label with a $formula$ in it is drawn by other means, which know no list of fonts."""
    get_glyph, path = mathtext.UnicodeFonts._get_glyph, _cjk_font()

    def get_glyph_or_cjk(self: Any, name: str, kind: str, symbol: str, *rest: Any) -> Any:
        if path and len(symbol) == 1 and ord(symbol) >= 0x2E80:  # where CJK starts
            font = self._get_font(path)
            if font.get_char_index(ord(symbol)):
                return font, ord(symbol), False
        return get_glyph(self, name, kind, symbol, *rest)

    mathtext.UnicodeFonts._get_glyph = get_glyph_or_cjk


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
when_imported("matplotlib._mathtext", _adjust_mathtext)
when_imported("multiprocessing", _start_by_fork)
os.cpu_count = _cpu_count
if hasattr(os, "process_cpu_count"):
    os.process_cpu_count = _cpu_count
