"""Does one operation on files. It runs in the sandbox, with no more rights than the code.

The operation comes on stdin. The answer goes to stdout after a mark, since a session's background
processes write there too.
"""

import datetime
import json
import os
import shutil
import stat
import sys
from typing import Any


def describe(path: str, shown: str) -> dict[str, Any]:
    own = os.lstat(path)
    is_link = stat.S_ISLNK(own.st_mode)
    return {
        "name": os.path.basename(shown),
        "path": shown,
        "type": "FILE_TYPE_DIRECTORY" if os.path.isdir(path) else "FILE_TYPE_FILE",
        "size": own.st_size,
        "mode": stat.S_IMODE(own.st_mode),
        "permissions": stat.filemode(own.st_mode),
        "owner": "user",
        "group": "user",
        "modifiedTime": datetime.datetime.fromtimestamp(own.st_mtime, datetime.UTC).isoformat(),
        **({"isSymlink": True, "symlinkTarget": printable(os.readlink(path))} if is_link else {}),
    }


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def entries(path: str, shown: str, depth: int) -> list[dict[str, Any]]:
    found = []
    for entry in sorted(os.scandir(path), key=lambda each: each.name):
        inner = os.path.join(shown, printable(entry.name))
        found.append(describe(entry.path, inner))
        if depth > 1 and entry.is_dir(follow_symlinks=False):
            found += entries(entry.path, inner, depth - 1)
    return found


def carry_out(name: str, path: str, shown: str, source: str, depth: int) -> dict[str, Any]:
    if name == "ListDir":
        return {"entries": entries(path, shown, depth)}
    if name == "Remove":
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.remove(path)
        return {}
    if name == "MakeDir":
        if os.path.lexists(path) and not os.path.isdir(path):
            raise NotADirectoryError(0, "Something else has that name")
        os.makedirs(path)
    elif name in ("Move", "Copy"):
        os.lstat(source)
        if os.path.isdir(path):
            raise IsADirectoryError(0, "A folder has that name")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if name == "Move":
            shutil.move(source, path)
        else:
            shutil.copyfile(source, path)
    return {"entry": describe(path, shown)}


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    mark = asked.pop("mark")
    try:
        status, answer = 200, json.dumps(carry_out(**asked))
    except OSError as error:
        status = {FileNotFoundError: 404, FileExistsError: 409}.get(type(error), 400)
        answer = error.strerror or "It is no regular file"
    print(f"{mark}{status}{answer}{mark}", end="")
