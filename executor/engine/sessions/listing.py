"""Finds sessions by their labels, a page at a time."""

import heapq
from collections.abc import Iterable, Mapping

from executor.engine.refusal import bad_request
from executor.v1 import executor_pb2 as pb

_MOST_LABELS, _MOST_LABEL_BYTES = 32, 4 << 10
_PAGE_SESSIONS = 500


def check_labels(labels: Mapping[str, str]) -> None:
    size = sum(len(name.encode()) + len(value.encode()) for name, value in labels.items())
    if len(labels) > _MOST_LABELS or size > _MOST_LABEL_BYTES:
        raise bad_request("labels", f"may be at most {_MOST_LABELS}, and 4 KiB in all")


def page(
    sessions: Iterable[pb.Session], request: pb.ListSessionsRequest
) -> pb.ListSessionsResponse:
    """A token is the last id of its page, so replicas' pages can be merged by this too."""
    check_labels(request.labels)
    wanted = dict(request.labels).items()
    found = {
        each.id: each
        for each in sessions
        if each.id > request.page_token and wanted <= dict(each.labels).items()
    }
    ids = heapq.nsmallest(_PAGE_SESSIONS, found)
    token = ids[-1] if len(ids) == _PAGE_SESSIONS else ""
    return pb.ListSessionsResponse(sessions=[found[each] for each in ids], next_page_token=token)
