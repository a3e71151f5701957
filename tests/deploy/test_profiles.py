"""The container's seccomp and AppArmor profiles."""

import json
import re

import pytest

from tests.deploy.programs import DEPLOY, ROOT, run

PROFILES = DEPLOY / "profiles"
KAFEL_NAMES = {
    "newfstat": "fstat",
    "newlstat": "lstat",
    "newstat": "stat",
    "newuname": "uname",
    "sendfile64": "sendfile",
    "umount": "umount2",
}


def allowed_in_the_container() -> set[str]:
    profile = json.loads((PROFILES / "seccomp.json").read_text())
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    return {name for rule in profile["syscalls"] for name in rule["names"]}


def allowed_in_the_jail() -> set[str]:
    policy = re.sub(r"//.*", "", (ROOT / "jail_configs/jail.kafel").read_text())
    without_conditions = re.sub(r"(?<!ERRNO)\([\w, ]*\) \{[^{}]*\}| ON \w+", "", policy)
    names = re.findall(r"\w+", " ".join(re.findall(r"ALLOW \{([^}]*)\}", without_conditions)))
    return {KAFEL_NAMES.get(name, name) for name in names}


def test_seccomp_allows_the_jails_calls_and_only_these_besides():
    """So code behaves as it does outside a container, and a reviewer has one short list."""
    container, jail = allowed_in_the_container(), allowed_in_the_jail()
    assert jail - container == set()
    assert container - jail == {"openat2", "pivot_root", "seccomp", "setgroups", "sethostname"}


@pytest.mark.containers
def test_apparmor_compiles(tmp_path):
    compiled = tmp_path / "compiled"
    run("apparmor_parser", "--skip-cache", f"--ofile={compiled}", PROFILES / "apparmor")
    assert b"nsjail-executor" in compiled.read_bytes()
