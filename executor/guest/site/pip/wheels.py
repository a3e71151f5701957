"""Installs a wheel that lies in the sandbox, each into a layer of its own."""

import os
import shutil
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from _sandbox import layers  # type: ignore[import-not-found]
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

_PROGRAM = """\
#!{python}
import sys
from importlib.metadata import EntryPoint
sys.exit(EntryPoint("", {value!r}, "").load()())
"""
_PLACES = {"purelib": "", "platlib": "", "scripts": "bin", "data": ""}


class Wheel:
    """Unpacked aside, until `install`. Raises ValueError with what is wrong."""

    def __init__(self, text: str) -> None:
        path, _, extras = text.removesuffix("]").partition(".whl[")
        path += ".whl" * bool(extras)
        self.name, version, _, tags = parse_wheel_filename(os.path.basename(path))
        self.pin = f"{self.name}=={version}"
        if tags.isdisjoint(sys_tags()):
            raise ValueError(f"{path} is not a supported wheel on this platform")
        os.makedirs(layers.WHEELS, exist_ok=True)
        self._aside = tempfile.TemporaryDirectory(dir=os.path.dirname(layers.WHEELS))
        self._folder = Path(self._aside.name, "layer")
        try:
            _unpack(path, self._folder)
            (self._package,) = metadata.distributions(path=[str(self._folder)])
        except (zipfile.BadZipFile, ValueError):
            raise ValueError(f"{path} is not a valid wheel") from None
        chosen = ["", *extras.split(",")]
        self.needs = []
        for need in map(Requirement, self._package.requires or ()):
            marker, need.marker = need.marker, None
            if not marker or any(marker.evaluate({"extra": extra}) for extra in chosen):
                self.needs.append(need)

    def install(self) -> None:
        for point in self._package.entry_points.select(group="console_scripts"):
            (program := self._folder / "bin" / point.name).parent.mkdir(exist_ok=True)
            program.write_text(_PROGRAM.format(python=sys.executable, value=point.value))
            program.chmod(0o755)
        remove(self.name)
        # Under a new name, since each Python remembers what it has found under the old one.
        self._folder.rename(Path(layers.WHEELS, f"{self.name}.{os.urandom(4).hex()}"))


def remove(name: str) -> None:
    for layer in Path(layers.WHEELS).glob(f"{canonicalize_name(name)}.*"):
        shutil.rmtree(layer)


def _unpack(path: str, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            unpacked = archive.extract(member, folder)
            if member.external_attr >> 16 & 0o100:
                os.chmod(unpacked, 0o755)
    for data in folder.glob("*.data"):
        for script in data.glob("scripts/*"):
            if (text := script.read_bytes()).startswith(b"#!python"):
                script.write_bytes(
                    b"#!%s\n%s" % (sys.executable.encode(), text.partition(b"\n")[2])
                )
            script.chmod(0o755)
        for kind, place in _PLACES.items():
            if (data / kind).is_dir():
                shutil.copytree(data / kind, folder / place, dirs_exist_ok=True)
        shutil.rmtree(data)
