"""The stored conversation of an LLM role with `memory`: reading it, and storing a turn within its limit."""

from typing import Self

from neuron_core import Exchange, RunEvent, RunRequest, RunState
from neuron_core.planners.memory_window import build_past_call
from synapse_workers.payloads import Payload, decode_json, encode_json
from synapse_workers.redaction import get_original_record, redact_record
from synapse_workers.roles.context import StepContext
from synapse_workers.step_control import MemoryUpdate, StepFailedError

# Every turn reads the whole conversation, so its size is limited whatever the model's context window is.
MAX_CONVERSATION_BYTES = 1_000_000


class StoredConversation:
    """The stored turns of one conversation, as one step reads and extends them.

    The step stores its turn before and after each tool call, and again with its answer. Each write replaces
    the previous one, which is the last entry because the step holds the conversation's lock. A failed step
    releases that lock. If other turns precede its retry, it adds a second entry, with only its new calls.

    An entry is an `Exchange` plus `id`, which is "STEP_ID/NUMBER", and `call_ids`, which says for each of its
    calls whether it has returned.

    Attributes:
        exchanges: The exchanges of the other steps, oldest first.
    """

    def __init__(self, serialized_entries: list[str], context: StepContext) -> None:
        self._context = context
        entries = [get_original_record(decode_json(text)) for text in serialized_entries]
        own_prefix = f"{context.step_id}/"
        if entries and entries[-1].get("id", "").startswith(own_prefix):
            self._number = entries.pop()["number"]
        else:
            self._number = entries[-1]["number"] + 1 if entries else 1
        self._byte_sizes = [
            (entry["number"], len(text.encode()))
            for entry, text in zip(entries, serialized_entries, strict=False)
        ]
        self._stored_call_ids: dict[str, bool] = {}
        exchanges = []
        for entry in entries:
            if entry.get("id", "").startswith(own_prefix):
                self._stored_call_ids |= entry["call_ids"]
            else:
                exchanges.append(Exchange(**entry))
        self.exchanges = tuple(exchanges)

    @classmethod
    async def load(cls, context: StepContext, key_expression: str) -> Self:
        """Read the conversation of the step in `context`.

        Args:
            context: The current attempt.
            key_expression: The role's `memory` expression, for the error message.

        Raises:
            StepFailedError: If the expression gave no key for the step's payload.
        """
        # There is no default key, because it would show one user's conversation to another.
        if not context.has_conversation:
            raise StepFailedError(
                f"its memory needs a key, and {key_expression} is missing, null or empty in its input."
            )
        return cls(await context.read_conversation(), context)

    def serialize_turn(
        self, request: RunRequest, starting_call_id: str | None = None, *, answer: str | Payload | None = None
    ) -> str:
        """Return the entry of the step's turn so far, as JSON text.

        Args:
            request: The engine request of the turn.
            starting_call_id: A call that is about to start, and has no `tool_started` event yet.
            answer: The model's final text or structured output, if it has answered.
        """
        state = RunState(request, {})
        for event in self._context.history:
            state.apply_event(RunEvent(type=event.type, data=event.data))
        call_ids: dict[str, bool] = {}
        calls = []
        for turn in state.turns:
            started_ids = {*turn.started_ids, *turn.results, starting_call_id}
            new_calls = [
                step
                for step in turn.steps
                if step.id in started_ids and self._stored_call_ids.get(step.id) != (step.id in turn.results)
            ]
            call_ids |= {call.id: call.id in turn.results for call in new_calls}
            calls.append([build_past_call(call, turn.results.get(call.id)) for call in new_calls])
        exchange = Exchange(
            number=self._number, input=state.input, calls=[*filter(None, calls)], answer=answer
        )
        # `id` must come first: `store_exchange` in `ledger/lua/lib/leases.lua` compares the prefix.
        entry = {
            "id": f"{self._context.step_id}/{self._number}",
            "call_ids": call_ids,
            **exchange.model_dump(exclude_defaults=True),
        }
        return encode_json(redact_record(entry, "input", "calls", "answer"))

    def build_update(self, request: RunRequest, answer: str | Payload) -> MemoryUpdate:
        """Build the update that stores the finished turn and drops the oldest exchanges that no longer fit.

        The step gets a `memory_trimmed` event if `MAX_CONVERSATION_BYTES` drops any exchange.

        Args:
            request: The engine request of the turn.
            answer: The model's final text or structured output.
        """
        text = self.serialize_turn(request, answer=answer)
        # The planner trims to fit the context window. A trim before a retry may refer to forgotten exchanges.
        trims = (event.data for event in self._context.events_since_retry if event.type == "memory_trimmed")
        trimmed_number = max((trim["through"] for trim in trims), default=0)
        sizes = [(number, size) for number, size in self._byte_sizes if number > trimmed_number]
        drop_count, total_bytes = 0, sum(size for _, size in sizes) + len(text.encode())
        while drop_count < len(sizes) and total_bytes > MAX_CONVERSATION_BYTES:
            drop_count, total_bytes = drop_count + 1, total_bytes - sizes[drop_count][1]
        kept_count = len(sizes) - drop_count
        if drop_count:
            self._context.add_event(
                "memory_trimmed",
                {"dropped": drop_count, "kept": kept_count, "through": sizes[drop_count - 1][0]},
            )
        return MemoryUpdate(text, kept_count + 1)
