"""A scripted model for fact extraction. It identifies each kind of prompt by its reply schema."""

import json

from neuron_core.models import Model, ModelReply


def build_reply(schema, prompt, *, copies=(), answers=None, certain=True):
    """Return the reply to one extraction prompt.

    Args:
        schema: The schema that the reply must have.
        prompt: The text of the prompt.
        copies: The reply to a request for fields, or a function from `prompt` to that reply.
        answers: Maps a substring of `prompt` to its answer, or to a first answer, a quote and a second
            answer.
        certain: Whether to reply "certain" to a certainty check.
    """
    reply_fields = set(schema["properties"])
    if reply_fields == {"verdict"}:
        return {"verdict": "certain" if certain else "guess"}
    if "answer" not in reply_fields:
        return copies(prompt) if callable(copies) else copies
    answer = next(
        (answer for substring, answer in (answers or {}).items() if substring in prompt), "not stated"
    )
    first_answer, quote, second_answer = answer if isinstance(answer, tuple) else (answer, "", answer)
    return {"quote": quote, "answer": second_answer} if "quote" in reply_fields else {"answer": first_answer}


class ScriptedExtractionModel(Model):
    """Replies with `build_reply`, which gets the constructor's arguments, and records each prompt in
    `prompts`.
    """

    name = "scripted:reader"

    def __init__(self, copies=(), **script):
        self.script, self.prompts = {"copies": copies, **script}, []

    async def chat(self, request):
        self.prompts.append(request.messages[-1].text)
        reply = build_reply(request.reply_schema, self.prompts[-1], **self.script)
        return ModelReply(text=reply if isinstance(reply, str) else json.dumps(reply))
