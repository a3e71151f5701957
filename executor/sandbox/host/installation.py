"""The Python environment that code runs in, and the parts of the host that the jail can see."""

import glob
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from executor.guest.protocol import places
from executor.guest.protocol.keeping import SERVERS_PACKAGES
from executor.sandbox.errors import HostError

GUEST = "/.executor/_executor"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
# No secrets live in these, and ordinary programs need them.
_ETC = (
    *("alternatives", "fonts", "ld.so.cache", "mime.types", "os-release"),
    *("protocols", "services", "ssl/certs"),
)
# Not the whole prefix, which may be a project's folder or hold a pip.conf with a password.
_IN_PREFIX = ("bin", "lib", "lib64", "pyvenv.cfg")
# What conda's libraries read there in place of /usr/share and /etc.
_IN_CONDA = ("etc/fonts", "fonts", "share", "ssl/cacert.pem", "ssl/cert.pem")
_RESERVED = ("/dev", "/proc", "/.executor")
_QUESTION = """
import importlib.util, json, platform, sys
print(json.dumps([
    sys.version_info >= (3, 11) and importlib.util.find_spec("IPython") is not None,
    platform.python_version(), sys.executable, [sys.prefix, sys.base_prefix], sys.path,
]))
"""


@dataclass(frozen=True)
class Mount:
    """A read-only view of the host's `source` at `target`, or a link there to `source`."""

    source: str
    target: str
    is_link: bool = False
    # Left out if the source has gone. It has no mounts beneath it.
    is_optional: bool = False


@dataclass(frozen=True)
class Environment:
    python: str
    version: str
    mounts: list[Mount]
    import_path: list[str]

    def packages(self) -> dict[str, str]:
        visible = [folder for folder in self.import_path if self.shows(Path(folder))]
        found = filter(self._has_source, metadata.distributions(path=visible))
        # Reversed, so that the copy which is imported wins.
        return dict(reversed([(each.name, each.version) for each in found if each.name]))

    def shows(self, path: Path) -> bool:
        """Whether the code can reach this file of the host."""
        sources = (os.path.realpath(mount.source) for mount in self.mounts if not mount.is_link)
        return any(path.resolve().is_relative_to(source) for source in sources)

    def _has_source(self, package: metadata.Distribution) -> bool:
        """After `pip install -e`, the modules lie in a folder that the code may not see."""
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if not origin.get("dir_info", {}).get("editable"):
            return True
        return self.shows(Path(unquote(urlsplit(origin["url"]).path)))


def inspect(python: Path, extra_mounts: list[str], patterns: Iterable[str] = ()) -> Environment:
    """`python` is an interpreter or a virtual environment. Each extra is SOURCE[:TARGET].

    `patterns` name what other languages need of the host, if it is there.
    """
    if python.is_dir():
        python /= "bin/python"
    try:
        command = [os.path.abspath(python), "-I", "-B", "-c", _QUESTION]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
        usable, version, executable, prefixes, import_path = json.loads(answer)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        reason = getattr(error, "strerror", None) or "it does not answer as Python does"
        raise HostError(f"Cannot run {python} as the code's Python: {reason}.") from None
    if not usable:
        raise HostError(
            f"The code's Python, {python}, must be 3.11 or later and have IPython in its own"
            f" environment. Install it with: {python} -m pip install ipython packaging tzdata"
        )

    mounts = [
        Mount(os.readlink(path), path, is_link=True) if os.path.islink(path) else Mount(path, path)
        for path in _SYSTEM
        if os.path.exists(path)
    ]
    prefixes += map(os.path.realpath, list(prefixes))
    wanted = [str(path) for pattern in _ETC for path in sorted(Path("/etc").glob(pattern))]
    wanted += [path for pattern in patterns for path in sorted(glob.glob(pattern))]
    for prefix in prefixes:
        is_conda = os.path.isdir(os.path.join(prefix, "conda-meta"))
        wanted += [os.path.join(prefix, part) for part in _IN_PREFIX + _IN_CONDA * is_conda]
    for path in filter(os.path.exists, wanted):
        _add(mounts, Mount(path, _without_alias(path)))
    for link in _links_from(executable):
        _add(mounts, Mount(os.path.realpath(link), _without_alias(link), is_link=True))
    mounts.append(Mount(str(Path(places.__file__).parents[1]), GUEST))
    if sys.prefix not in prefixes:  # variables are saved with the server's cloudpickle
        saver = metadata.distribution("cloudpickle").locate_file("cloudpickle")
        mounts.append(Mount(str(saver), f"{SERVERS_PACKAGES}/cloudpickle"))
    for text in extra_mounts:
        mounts.append(_operators_mount(text, mounts))
    return Environment(executable, version, mounts, import_path)


def _add(mounts: list[Mount], mount: Mount) -> None:
    if not any(Path(mount.target).is_relative_to(other.target) for other in mounts):
        mounts.append(mount)


def _links_from(path: str) -> list[str]:
    """An interpreter may be reached through links that lie outside its prefixes."""
    links = []
    while os.path.islink(path):
        links.append(path)
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return links


def _without_alias(target: str) -> str:
    if Path(target).is_relative_to(places.WORKSPACE_ALIAS):
        return places.WORKSPACE + target.removeprefix(places.WORKSPACE_ALIAS)
    return target


def _operators_mount(text: str, mounts: list[Mount]) -> Mount:
    source, _, target = text.removesuffix(":ro").partition(":")  # as Docker's users will write
    if not source or ":" in target:
        raise HostError(f"Cannot mount {text}: write SOURCE or SOURCE:TARGET. It is read-only.")
    source = os.path.abspath(source)
    place = Path(_without_alias(os.path.normpath(target or source)))
    if not os.path.exists(source):
        raise HostError(f"Cannot mount {source}: it does not exist.")
    if not place.is_absolute():
        raise HostError(f"Cannot mount {text}: the place in the sandbox must start with /.")
    taken = [*_RESERVED, *(mount.target for mount in mounts)]
    covered = [*taken, places.WORKSPACE, places.WORKSPACE_ALIAS, places.HOME, "/tmp"]
    clashes = [other for other in taken if place.is_relative_to(other)]
    clashes += [other for other in covered if Path(other).is_relative_to(place)]
    if clashes:
        raise HostError(
            f"Cannot mount {source} at {place}: that overlaps {clashes[0]} in the sandbox."
            f" Name another place, as in --mount {source}:/data"
        )
    return Mount(source, str(place))
