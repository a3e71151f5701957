"""Mistral's Conversations API, with the code run here and reported as the hosted tool's is."""

import inspect
import json
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from mistralai.client import Mistral, models

from executor.client import CodeTool

Inputs = str | Sequence[Any]
"""A user's message, or a list of the SDK's input entries."""

_HOSTED_NAME = "code_interpreter"
_UNFINISHED = "[The application stopped before this call had its answer. It may have run.]"


class Conversation:
    """One conversation, in which the tool's calls come back as `tool.execution` entries.

    Calls of your own functions come back as they are: answer them with the next `send`.

    Args:
        conversation_id: Goes on with an earlier conversation.
        max_rounds: The most requests to Mistral for one message.
        options: For `conversations.start`: the `agent_id` of an agent that has `tool.schema` among
            its tools, or a `model`, which is given it. Those that `append` takes too, such as
            `store`, go with every request.
    """

    def __init__(
        self,
        mistral: Mistral,
        tool: CodeTool,
        *,
        conversation_id: str | None = None,
        max_rounds: int = 50,
        **options: Any,
    ) -> None:
        self.id = conversation_id
        self._api = mistral.beta.conversations
        self._tool = tool
        self._max_rounds = max_rounds
        if "model" in options:
            options["tools"] = [*(options.get("tools") or ()), tool.schema]
        self._start_options = options
        # A misspelt `store` must not pass in silence where no conversation is started.
        inspect.signature(self._api.start).bind_partial(**options)
        # `append` has defaults of its own, store=True among them, whatever `start` was given.
        taken = inspect.signature(self._api.append).parameters
        self._append_options = {name: value for name, value in options.items() if name in taken}
        # By call id. Kept until Mistral has taken them, so `send([])` goes on after a failure.
        self._answers: dict[str, str] = {}

    def send(self, inputs: Inputs) -> models.ConversationResponse:
        """Send a message, and run the model's code until it has answered."""
        outputs: list[Any] = []
        usage = models.ConversationUsageInfo()
        for entries in self._rounds(inputs):
            response: models.ConversationResponse = self._request(entries, stream=False)
            self.id = response.conversation_id
            usage = _total(usage, response.usage)
            calls = [out for out in response.outputs if isinstance(out, models.FunctionCallEntry)]
            ours = self._take(calls)
            outputs += [self._run(out) if out in ours else out for out in response.outputs]
            if not ours or ours != calls:
                break
        return response.model_copy(update={"outputs": outputs, "usage": usage})

    def stream(self, inputs: Inputs) -> Iterator[models.ConversationEvents]:
        """As `send`, in events. Each run gives `tool.execution.started`, then `.done`."""
        usage = models.ConversationUsageInfo()
        first_index = 0
        for number, entries in enumerate(self._rounds(inputs)):
            done, deltas, first_index = yield from self._relay(entries, first_index, number == 0)
            if done is None:  # Mistral's error has been passed on, and a call may be incomplete.
                return
            usage = _total(usage, done.usage)
            calls = {index: _joined(parts) for index, parts in deltas.items()}
            ours = self._take(list(calls.values()))
            for index, call in calls.items():
                events = self._run_in_events(call, index) if call in ours else deltas[index]
                yield from map(_wrapped, events)
            if not ours or len(ours) < len(calls):
                yield _wrapped(done.model_copy(update={"usage": usage}))
                return

    def _rounds(self, inputs: Inputs) -> Iterator[list[Any]]:
        """The caller's entries for each request: only the first has any."""
        if isinstance(inputs, str):
            inputs = [models.MessageInputEntry(role="user", content=inputs)]
        yield list(inputs)
        for _ in range(self._max_rounds - 1):
            yield []
        raise RuntimeError(
            f"the model was still running code after max_rounds={self._max_rounds}: "
            "`send([])` lets it go on"
        )

    def _request(self, entries: list[Any], *, stream: bool) -> Any:
        answers = [
            models.FunctionResultEntry(tool_call_id=call_id, result=text)
            for call_id, text in self._answers.items()
        ]
        inputs = [*answers, *entries]
        if self.id is None:
            start = self._api.start_stream if stream else self._api.start
            response = start(inputs=inputs, **self._start_options)
        else:
            append = self._api.append_stream if stream else self._api.append
            response = append(conversation_id=self.id, inputs=inputs, **self._append_options)
        self._answers.clear()
        return response

    def _relay(
        self, entries: list[Any], first_index: int, opening: bool
    ) -> Generator[
        models.ConversationEvents,
        None,
        tuple[models.ResponseDoneEvent | None, dict[int, list[models.FunctionCallEvent]], int],
    ]:
        """Pass on one response's events. Return its end, its calls and the next free index."""
        done, next_index = None, first_index
        deltas: dict[int, list[models.FunctionCallEvent]] = defaultdict(list)
        with self._request(entries, stream=True) as events:
            for event in events:
                data = event.data
                if hasattr(data, "output_index"):  # Each response counts from 0.
                    data.output_index = first_index + (data.output_index or 0)
                    next_index = max(next_index, data.output_index + 1)
                if isinstance(data, models.FunctionCallEvent):
                    deltas[data.output_index or 0].append(data)
                elif isinstance(data, models.ResponseDoneEvent):
                    done = data
                elif isinstance(data, models.ResponseStartedEvent):
                    self.id = data.conversation_id
                    if opening:
                        yield event
                else:
                    yield event
        return done, deltas, next_index

    def _take(self, calls: list[models.FunctionCallEntry]) -> list[models.FunctionCallEntry]:
        """The calls to run here. One that awaits a person's consent is the application's."""
        ours = [
            call
            for call in calls
            if call.name == self._tool.name
            and call.confirmation_status not in ("pending", "denied")
        ]
        self._answers |= {call.tool_call_id: _UNFINISHED for call in ours}
        return ours

    def _run(self, call: Any) -> models.ToolExecutionEntry:
        reply = self._tool.call(call.arguments)
        self._answers[call.tool_call_id] = reply.text
        if reply.result:
            entry = reply.result.to_entry()
        else:
            text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
            entry = {"id": call.id, "name": _HOSTED_NAME, "arguments": text, "info": {"code": ""}}
        entry["info"]["code_output"] = reply.text
        return models.ToolExecutionEntry.model_validate(entry)

    def _run_in_events(self, call: models.FunctionCallEntry, index: int) -> Iterator[Any]:
        # The call's id, because an execution has none until it starts.
        both: dict[str, Any] = {"id": call.id, "name": _HOSTED_NAME, "output_index": index}
        yield models.ToolExecutionStartedEvent(
            arguments=str(call.arguments), created_at=call.created_at, **both
        )
        entry = self._run(call)
        finished = entry.completed_at or call.created_at
        yield models.ToolExecutionDoneEvent(info=entry.info, created_at=finished, **both)


def _joined(deltas: list[models.FunctionCallEvent]) -> models.FunctionCallEntry:
    first = deltas[0]
    statuses = [delta.confirmation_status for delta in deltas if delta.confirmation_status]
    return models.FunctionCallEntry(
        id=first.id,
        name=first.name,
        tool_call_id=first.tool_call_id,
        created_at=first.created_at,
        arguments="".join(delta.arguments for delta in deltas),
        confirmation_status=statuses[-1] if statuses else None,
    )


def _wrapped(data: Any) -> models.ConversationEvents:
    return models.ConversationEvents.model_construct(event=data.type, data=data)


def _total(
    earlier: models.ConversationUsageInfo, last: models.ConversationUsageInfo
) -> models.ConversationUsageInfo:
    counts = {
        name: (getattr(earlier, name) or 0) + (getattr(last, name) or 0)
        for name in ("prompt_tokens", "completion_tokens", "total_tokens", "connector_tokens")
    }
    connectors = Counter(earlier.connectors or {}) + Counter(last.connectors or {})
    return last.model_copy(update={**counts, "connectors": dict(connectors)})
