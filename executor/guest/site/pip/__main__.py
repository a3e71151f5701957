"""Answers `pip install`, `list`, `freeze` and `show` from what is installed."""

import importlib.util
import json
import re
import sys
from importlib import metadata

_NO_NETWORK = (
    "The sandbox has no network, so packages cannot be added from here. Use what `pip list` shows,"
    " or ask the operator of this service to add the package to the sandbox's environment."
)
_REQUIREMENTS_FILE = re.compile("(?:-r|--requirement=?)(.*)")
_OPTIONS_WITH_VALUE = {
    *("-c", "--constraint", "-f", "--find-links", "-i", "--index-url", "--extra-index-url"),
    *("-t", "--target", "--trusted-host", "--timeout", "--retries", "--progress-bar", "--format"),
    *("--root-user-action", "--upgrade-strategy", "--only-binary", "--no-binary"),
}


def main(arguments: list[str]) -> int | str:
    command, *wanted = _operands(arguments) or [""]
    if not command and {"-V", "--version"} & set(arguments):
        print("pip, as a stand-in that answers from what is installed")
        return 0
    if command == "install":
        if not wanted and not any(map(_REQUIREMENTS_FILE.match, arguments)):
            return "ERROR: name at least one package to install."
        quiet = any(re.fullmatch("-U?q+U?|--quiet", argument) for argument in arguments)
        missing = [text for text in wanted if not _is_satisfied(text, quiet)]
        return f"ERROR: cannot install {', '.join(missing)}. {_NO_NETWORK}" if missing else 0
    if command in ("list", "freeze"):
        _list("freeze" if command == "freeze" else " ".join(arguments))
        return 0
    if command == "show":
        found = {name: version for name in wanted if (version := _version(name))}
        print("---\n".join(f"Name: {name}\nVersion: {found[name]}\n" for name in found), end="")
        if missing := [name for name in wanted if name not in found]:
            print(f"WARNING: Package(s) not found: {', '.join(missing)}", file=sys.stderr)
        return 0 if found else 1
    return f"Here pip can only install, list, freeze and show. {_NO_NETWORK}"


def _list(options: str) -> None:
    versions = {found.name: found.version for found in reversed([*metadata.distributions()])}
    rows = sorted((row for row in versions.items() if row[0]), key=lambda row: row[0].lower())
    if "json" in options:
        print(json.dumps([{"name": name, "version": version} for name, version in rows]))
    elif "freeze" in options:
        print(*map("==".join, rows), sep="\n")
    else:
        print("Package Version", "------- -------", *map(" ".join, rows), sep="\n")


def _operands(arguments: list[str]) -> list[str]:
    operands = []
    rest = iter(arguments)
    for argument in rest:
        if option := _REQUIREMENTS_FILE.fullmatch(argument):
            with open(option[1] or next(rest, ""), encoding="utf-8-sig") as file:
                lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in file]
            operands += [line for line in lines if line and not line.startswith("-")]
        elif argument in _OPTIONS_WITH_VALUE:
            next(rest, None)
        elif not argument.startswith("-"):
            operands.append(argument)
    return operands


def _is_satisfied(text: str, quiet: bool) -> bool:
    version = _version(text)
    # Models also ask by the name that they import: sklearn, PIL, sqlite3.
    if not version and not (text.isidentifier() and _is_module(text)):
        return _meets_conditions(text, quiet)
    if not quiet:
        print(f"Requirement already satisfied: {text}", *([f"({version})"] if version else []))
    return True


def _is_module(name: str) -> bool:
    spec = importlib.util.find_spec(name) if name != "__main__" else None
    # Not a folder or file of that name in the workspace.
    installed = bool(spec and spec.origin and spec.origin.startswith(sys.prefix))
    return installed or name == "pip" or name in sys.stdlib_module_names


def _meets_conditions(text: str, quiet: bool) -> bool:
    """For a requirement with a version, extras or a marker."""
    try:
        from packaging.requirements import Requirement

        wanted = Requirement(text)
    except (ImportError, ValueError):  # an operator's environment may lack `packaging`
        return False
    if wanted.name == "pip" or (wanted.marker and not wanted.marker.evaluate()):
        return True
    if not (version := _version(wanted.name)):
        return False
    if not wanted.specifier.contains(version, prereleases=True):
        print(f"{wanted.name} {version} is installed, which is not {text}", file=sys.stderr)
        return False
    return _is_satisfied(wanted.name, quiet)


def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name or "?")), None)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        sys.exit(f"ERROR: {error}")
