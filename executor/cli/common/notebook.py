"""Runs a Jupyter notebook's code cells, for `executor run`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from executor.cli.common.connection import Failure
from executor.cli.common.terminal import note
from executor.client import Result, Session, Status
from executor.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class Cell:
    code: str
    may_raise: bool


@dataclass(frozen=True)
class Notebook:
    language: str
    cells: list[Cell]

    @classmethod
    def read(cls, name: str, data: bytes) -> Self | None:
        """None if it is not a notebook. The content decides, since piped input has no name."""
        try:
            document = json.loads(data)
            version = document["nbformat"]
        except (ValueError, RecursionError, TypeError, KeyError):
            if name.lower().endswith(".ipynb"):
                raise Failure(f"cannot read {name}: it is not a notebook's JSON") from None
            return None
        if version != 4:
            raise Failure(f"{name} is not in notebook format 4: save it again with Jupyter")
        try:
            about = document.get("metadata", {})
            language = about.get("kernelspec", {}).get("language")
            language = language or about.get("language_info", {}).get("name") or "python"
            cells = []
            for cell in document["cells"]:
                tags = cell.get("metadata", {}).get("tags", ())
                if cell["cell_type"] == "code" and "skip-execution" not in tags:
                    cells.append(Cell("".join(cell["source"]), "raises-exception" in tags))
        except (AttributeError, TypeError, KeyError) as error:
            raise Failure(f"cannot read {name}: the notebook is damaged ({error!r})") from None
        if not cells:
            raise Failure(f"{name} has no code cell to run")
        return cls(str(language), cells)

    def run(self, run_cell: Callable[[str], Result], session: Session) -> Result:
        """Run the cells until one fails. The result has all that they showed and left."""
        whole = pb.ExecuteResponse(status=pb.STATUS_OK)
        files: dict[str, pb.File] = {}
        for number, cell in enumerate(self.cells, 1):
            result = run_cell(cell.code)
            whole.displays.extend(result.response.displays)
            files |= {file.path: file for file in result.response.files}
            if not (result.ok or (cell.may_raise and result.status is Status.ERROR)):
                whole.status, whole.exit_code = result.response.status, result.exit_code
                note(f"stopped at code cell {number} of {len(self.cells)}")
                break
        # A file that a later cell renamed or removed is not part of the outcome.
        whole.files.extend(files[file.path] for file in session.list_files() if file.path in files)
        return Result("", whole)
