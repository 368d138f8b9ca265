"""Measures how accurately SYNAPSE_MODEL extracts facts from text for a rulebook.

Each JSON line of FILE has an `id`, a `text` and an `answer`. With --rulebook, `answer` is that rulebook's
expected decision. Without it, the line also has a yes-or-no `question`, and `answer` is null if the text does
not state it. Replies are cached, so an interrupted run resumes where it stopped.
"""

import argparse
import asyncio
import json
from collections import Counter
from pathlib import Path
from typing import Any

from neuron_core.models import ChatRequest, Model, ModelReply
from solvers import Rulebook
from solvers.rulebooks.loader import load_rules
from synapse_workers.evaluation.cache import CachedModel
from synapse_workers.settings import Settings

SINGLE_FACT_RULEBOOK = 'decides = ["fact"]\nfacts.fact = {{ type = "boolean", ask = {} }}'


class PromptBatchingModel(CachedModel):
    """Serializes calls, and prefers those with the previous call's system prompt, which the server caches."""

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings.home / "replies", server_url=settings.base_url or "")
        self._pending_by_prompt, self._condition = Counter[str | None](), asyncio.Condition()
        self._last_prompt: str | None = None

    async def chat(self, request: ChatRequest) -> ModelReply:
        self._pending_by_prompt[request.system] += 1
        async with self._condition:
            await self._condition.wait_for(
                lambda: request.system == self._last_prompt or not self._pending_by_prompt[self._last_prompt]
            )
            self._last_prompt = request.system
            reply = await super().chat(request)
            self._pending_by_prompt[request.system] -= 1
            self._condition.notify_all()
            return reply


async def grade_case(case: dict[str, Any], rulebook_path: str | None, model: PromptBatchingModel) -> str:
    """Decide `case` with `model`, and print and return its grade.

    Returns:
        "right" or "wrong" for a decision. Without one, "rightly unknown" if none is expected, and otherwise
        "asked".
    """
    rulebook_toml = SINGLE_FACT_RULEBOOK.format(json.dumps(case.get("question"), ensure_ascii=False))
    rulebook = (
        Rulebook.load(rulebook_path)
        if rulebook_path
        else Rulebook(load_rules("fact.toml", lambda _: rulebook_toml))
    )
    decision = await rulebook.decide(case["text"], llm=model)
    decided_value = next(iter(decision.values.values()), None)
    if decided_value is None:
        result = "rightly unknown" if case["answer"] is None else "asked"
    else:
        result = "right" if decided_value == case["answer"] else "wrong"
    print(case["id"], result, decided_value, *decision.missing, flush=True)
    return result


async def main() -> None:
    """Grade the selected cases, and print the totals."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rulebook")
    parser.add_argument("--lines", default=":", help="A slice of the lines, such as 150:300 or 4::10.")
    arguments, settings = parser.parse_args(), Settings.load()
    if (live_model := settings.load_model()) is None:
        parser.error("SYNAPSE_MODEL is not set.")
    line_slice = slice(*(int(part) if part else None for part in arguments.lines.split(":")))
    cases = map(json.loads, arguments.file.read_text(encoding="utf-8").splitlines()[line_slice])
    model = PromptBatchingModel(live_model, settings)
    grades = Counter(await asyncio.gather(*(grade_case(case, arguments.rulebook, model) for case in cases)))
    print(", ".join(f"{count} {result}" for result, count in sorted(grades.items())))
    print(f"{model.calls} calls, {model.seconds:.0f} s, {model.usage.output_tokens} tokens written")


if __name__ == "__main__":
    asyncio.run(main())
