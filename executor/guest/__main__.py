"""What nsjail starts: a template, whose sealed forks become workers."""

from typing import Any

from .boot import template


def _load_runtime(config: dict[str, Any]) -> template.Serve:
    from .runtime import worker

    worker.prepare(config["libraries"])
    return worker.serve


template.main(_load_runtime)
