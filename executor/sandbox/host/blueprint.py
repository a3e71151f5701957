"""Everything about the jail that is settled once, at start."""

import os
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.text_encoding import CEscape
from nsjail import bundled_nsjail

from executor.guest.protocol import places
from executor.sandbox.errors import HostError

from . import seccomp
from .installation import GUEST, Environment
from .users import Users

_PACKAGE = Path(__file__).parents[2]
# A wheel has them inside the package, a checkout beside it.
DEFAULT_CONFIGS = next(
    (folder for folder in [_PACKAGE / "jail_configs"] if folder.is_dir()),
    _PACKAGE.parent / "jail_configs",
)


@dataclass(frozen=True)
class Blueprint:
    nsjail: Path
    nsjail_config: str
    python: str
    # For the template's `seal.prepare`.
    seal_config: dict[str, object]


def draw(
    environment: Environment,
    users: Users,
    *,
    nsjail: Path | None,
    configs: Path,
    own_proc: bool,
    for_watchdog: bool,
) -> Blueprint:
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        raise HostError("This kernel lacks CONFIG_PROC_CHILDREN. Use a distribution's kernel.")
    try:
        fixed = (configs / "jail.cfg").read_text()
    except OSError as error:
        raise HostError(f"Cannot read {error.filename}: {error.strerror}.") from None
    path = f"/.executor/bin:{places.HOME}/.local/bin:{os.path.dirname(environment.python)}"
    path += ":/usr/local/bin:/usr/bin:/bin"
    lines = [
        fixed,
        users.nsjail_config(),
        f"seccomp_policy_file: {_quoted(str(configs.absolute() / 'jail.kafel'))}",
        f"envar: {_quoted(f'PATH={path}')}",
        f'envar: "PYTHONPATH={GUEST}/site"',
        # The seal writes id maps through this one, then covers it or takes it away.
        'mount { dst: "/proc" rw: true '
        + ('fstype: "proc" }' if own_proc else 'src: "/proc" is_bind: true }'),
    ]
    if for_watchdog:
        # It too reads as zeros, but cannot be mapped as shared memory that no one counts.
        lines.append('mount { src: "/dev/full" dst: "/dev/zero" is_bind: true }')
    for mount in environment.mounts:
        kind = "is_symlink: true" if mount.is_link else "is_bind: true nosuid: true nodev: true"
        kind += " mandatory: false" * mount.is_optional
        lines.append(
            f"mount {{ src: {_quoted(mount.source)} dst: {_quoted(mount.target)} {kind} }}"
        )
    second_filter = seccomp.compile_filter(configs / "sandbox.toml", for_watchdog=for_watchdog)
    return Blueprint(
        nsjail=nsjail or bundled_nsjail(),
        nsjail_config="\n".join(lines),
        python=environment.python,
        seal_config={
            "mounts": [m.target for m in environment.mounts if not (m.is_link or m.is_optional)],
            "seccomp_filter": second_filter.hex(),
            "own_proc": own_proc,
        },
    )


def _quoted(text: str) -> str:
    return f'"{CEscape(os.fsencode(text), as_utf8=False)}"'
