"""Names the cause, and the remedy, when a host cannot make a sandbox."""

import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

_OLDEST_KERNEL = (5, 14)
_TRY_USER_NAMESPACE = "import ctypes; raise SystemExit(ctypes.CDLL(None).unshare(0x10000000))"
_SEE_DOCS = "In a container, use the profiles in deploy/profiles (see docs/deploy.md)."


def explain(failure: str, nsjail: Path, *, own_proc: bool) -> str:
    """Puts the likeliest cause in front of what nsjail or the seal said."""
    checks: list[Callable[[], str | None]] = [kernel, user_namespaces, lambda: apparmor(nsjail)]
    if own_proc:
        checks.append(masked_proc)
    checks.append(outer_seccomp)
    cause = next(filter(None, (check() for check in checks)), None)
    return "\n".join(filter(None, ["Cannot make a sandbox.", cause, f"What failed: {failure}"]))


def kernel() -> str | None:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if version < _OLDEST_KERNEL:
        return f"Linux {platform.release()} is too old. Use 5.14 or later."
    return None


def user_namespaces() -> str | None:
    if _read("/proc/sys/user/max_user_namespaces") == "0":
        return _turned_off("user.max_user_namespaces=63000")
    if _read("/proc/sys/kernel/unprivileged_userns_clone") == "0" and os.geteuid() != 0:
        return _turned_off("kernel.unprivileged_userns_clone=1")
    trial = subprocess.run([sys.executable, "-I", "-S", "-c", _TRY_USER_NAMESPACE], check=False)
    if trial.returncode != 0 and not _apparmor_restricts():
        return f"This process is not allowed to make a user namespace. {_SEE_DOCS}"
    return None


def apparmor(nsjail: Path) -> str | None:
    label = _read("/proc/self/attr/apparmor/current")
    if label.endswith("(enforce)"):
        return f"The AppArmor profile {label} may forbid mounts. {_SEE_DOCS}"
    if not _apparmor_restricts():
        return None
    # Named for the path, since each environment has an nsjail of its own.
    name = "executor" + re.sub(r"\W+", "-", str(nsjail), flags=re.ASCII)[-200:]
    path = re.sub(r'([][*?{}^"\\])', r"\\\1", str(nsjail))
    profile = f'abi <abi/4.0>, profile {name} "{path}" flags=(unconfined) {{ userns, }}'
    return (
        "AppArmor restricts user namespaces here, as Ubuntu 24.04 and later do by default."
        " Allow them for nsjail with:\n"
        f"  echo {shlex.quote(profile)} | sudo tee /etc/apparmor.d/{name}"
        f" && sudo apparmor_parser -r /etc/apparmor.d/{name}"
    )


def masked_proc() -> str | None:
    targets = [line.split()[4] for line in _read("/proc/self/mountinfo").splitlines()]
    masks = [path for path in targets if re.match("/proc/(?!sys/fs/binfmt_misc|fs/nfsd)", path)]
    if not masks:
        return None
    return (
        f"Parts of /proc are masked ({masks[0]}), so the kernel will not mount another. Pass"
        " --no-proc to give sandboxes none, or unmask it: `--security-opt systempaths=unconfined`"
        " in Docker, `procMount: Unmasked` in Kubernetes."
    )


def outer_seccomp() -> str | None:
    if re.search(r"^Seccomp:\s*2", _read("/proc/self/status"), re.MULTILINE):
        return f"A seccomp filter on the server may forbid namespaces or mounts. {_SEE_DOCS}"
    return None


def _apparmor_restricts() -> bool:
    restricted = _read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
    return restricted and os.geteuid() != 0


def _turned_off(setting: str) -> str:
    return f"User namespaces are turned off. Turn them on with:\n  sudo sysctl -w {setting}"


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
