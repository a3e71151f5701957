"""Answers `pip install`, `list`, `freeze` and `show` from what is installed."""

import re
import sys
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

_NO_NETWORK = (
    "The sandbox has no network, so packages cannot be added from here. Use what `pip list` shows,"
    " or ask the operator of this service to add the package to the sandbox's environment."
)
_OPTIONS_WITH_VALUE = {
    *("-c", "--constraint", "-f", "--find-links", "-i", "--index-url", "--extra-index-url"),
    *("-t", "--target", "--trusted-host", "--timeout", "--retries", "--progress-bar", "--format"),
    *("--root-user-action", "--upgrade-strategy", "--only-binary", "--no-binary"),
}


def main(arguments: list[str]) -> int | str:
    command, *wanted = _operands(arguments) or [""]
    if command == "install":
        quiet = any(re.fullmatch("-U?q+U?|--quiet", argument) for argument in arguments)
        missing = [text for text in wanted if not _is_satisfied(text, quiet)]
        return f"ERROR: cannot install {', '.join(missing)}. {_NO_NETWORK}" if missing else 0
    if command in ("list", "freeze"):
        between = " " if command == "list" else "=="
        lines = {f"{found.name}{between}{found.version}" for found in metadata.distributions()}
        print(*sorted(lines, key=str.lower), sep="\n")
        return 0
    if command == "show":
        for name in wanted:
            if not (version := _version(name)):
                return f"Package not found: {name}"
            print(f"Name: {name}\nVersion: {version}")
        return 0
    return f"Here pip can only install, list, freeze and show. {_NO_NETWORK}"


def _operands(arguments: list[str]) -> list[str]:
    operands = []
    rest = iter(arguments)
    for argument in rest:
        if argument in ("-r", "--requirement"):
            with open(next(rest, ""), encoding="utf-8-sig") as file:
                lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in file]
            operands += [line for line in lines if line and not line.startswith("-")]
        elif argument in _OPTIONS_WITH_VALUE:
            next(rest, None)
        elif not argument.startswith("-"):
            operands.append(argument)
    return operands


def _is_satisfied(text: str, quiet: bool) -> bool:
    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        return False
    if wanted.name == "pip" or (wanted.marker and not wanted.marker.evaluate()):
        return True
    version = _version(wanted.name)
    if not version or not wanted.specifier.contains(version, prereleases=True):
        if version:
            print(f"{wanted.name} {version} is installed, which is not {text}", file=sys.stderr)
        return False
    if not quiet:
        print(f"Requirement already satisfied: {text} ({version})")
    return True


def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        sys.exit(f"ERROR: {error}")
