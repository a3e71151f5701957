"""The command line: `pip install`, `list`, `freeze` and `show`."""

import json
import os
import re
import sys
from importlib import metadata

from .install import install, version_of

_REQUIREMENTS_FILE = re.compile("(?:-r|--requirement=?)(.*)")
_OPTIONS_WITH_VALUE = {
    *("-c", "--constraint", "-f", "--find-links", "-i", "--index-url", "--extra-index-url"),
    *("-t", "--target", "--trusted-host", "--timeout", "--retries", "--progress-bar", "--format"),
    *("--root-user-action", "--upgrade-strategy", "--only-binary", "--no-binary"),
    *("--prefix", "--root"),
}


def main(arguments: list[str]) -> int | str:
    operands, options = _split(arguments)
    command, *wanted = operands or [""]
    if not command and {"-V", "--version"} & set(arguments):
        print("pip, as a stand-in that can install, list, freeze and show")
        return 0
    if command == "install":
        if not wanted and not any(map(_REQUIREMENTS_FILE.match, arguments)):
            return "ERROR: name at least one package to install."
        return install(wanted, options)
    if command in ("list", "freeze"):
        _list("freeze" if command == "freeze" else " ".join(arguments))
        return 0
    if command == "show":
        found = {name: version for name in wanted if (version := version_of(name))}
        print("---\n".join(f"Name: {name}\nVersion: {found[name]}\n" for name in found), end="")
        if missing := [name for name in wanted if name not in found]:
            print(f"WARNING: Package(s) not found: {', '.join(missing)}", file=sys.stderr)
        return 0 if found else 1
    return "Here pip can only install, list, freeze and show."


def _list(options: str) -> None:
    versions = {found.name: found.version for found in reversed([*metadata.distributions()])}
    rows = sorted((row for row in versions.items() if row[0]), key=lambda row: row[0].lower())
    if "json" in options:
        print(json.dumps([{"name": name, "version": version} for name, version in rows]))
    elif "freeze" in options:
        print(*map("==".join, rows), sep="\n")
    else:
        print("Package Version", "------- -------", *map(" ".join, rows), sep="\n")


def _split(arguments: list[str], within: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    """Operands and options, with those of requirements files. `within` are those being read."""
    operands, options = list[str](), list[str]()
    rest = iter(arguments)
    for argument in rest:
        if option := _REQUIREMENTS_FILE.fullmatch(argument):
            folder = os.path.dirname(within[-1]) if within else ""
            path = os.path.realpath(os.path.join(folder, option[1] or next(rest, "")))
            if path not in within:
                found = _split(_arguments_in(path), (*within, path))
                operands, options = operands + found[0], options + found[1]
        elif argument.startswith("-"):
            options.append(argument)
            if argument in _OPTIONS_WITH_VALUE:
                next(rest, None)
        else:
            operands.append(argument)
    return operands, options


def _arguments_in(requirements: str) -> list[str]:
    arguments = []
    with open(requirements, encoding="utf-8-sig") as file:
        for line in filter(None, (re.sub(r"(^|\s)#.*", "", each).strip() for each in file)):
            arguments += line.split() if line.startswith("-") else [line]
    return arguments


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        sys.exit(f"ERROR: {error}")
