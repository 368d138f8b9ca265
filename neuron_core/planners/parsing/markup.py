"""Recognizes the control markup of open-weight models in a reply, and strips their thinking blocks.

A marker is a special token or tag such as `<tool_call>` or `<|eot_id|>`. The patterns match markers by their
form and keywords, so that one pattern covers many model families. Markup that is quoted, in inline code or in
a call's arguments, is treated as text.
"""

import json
import re

from neuron_core.serialization.decimals import parse_float_losslessly

# `strict=False`, because small models put literal line breaks inside strings.
LENIENT_JSON_DECODER = json.JSONDecoder(strict=False, parse_float=parse_float_losslessly)
# Each attempt may scan to the end of the text, so an unlimited number would take quadratic time.
MAX_PARSE_ATTEMPTS = 50

_THINKING_TAG_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
THINKING_BLOCK = re.compile(
    rf"""<({_THINKING_TAG_NAME})>.*?(?:</\1>|\Z) | \[THINK\].*?(?:\[/THINK\]|\Z) | ◁think▷.*?(?:◁/think▷|\Z)
    | <\|(?:begin_of|start)_{_THINKING_TAG_NAME}\|>.*?(?:<\|end_(?:of_)?{_THINKING_TAG_NAME}\|>|\Z)
    | <\|channel>.*?(?:<channel\|>|\Z) | <unused94>.*?(?:<unused95>|\Z)
    | (?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>.*?(?:<\|end\|>|\Z)""",
    re.S | re.I | re.X,
)
# A thinking tag counts only at a sentence boundary. Within a sentence, the text merely mentions it.
_SENTENCE_BOUNDARY = re.compile(r"(?:^|[.!?。])[ \t]*+(?=[<\[◁])", re.M)
_END_OF_THINKING = re.compile(rf"</{_THINKING_TAG_NAME}>|\[/THINK\]|<channel\|>", re.I)
_CALL_START = re.compile(r"\s*(?:\{|\[[^/]|<[^/c]|```)")
# The tokens that start the assistant's turn, if the server has left them in the reply.
_ROLE_HEADER = re.compile(
    r"""\A\s*(?:<\|?\w*start\w*\|?>(?:assistant|model)(?:<\|\w*header\w*\|>|(?=\n|\Z))
    | <[|｜][Aa]ssistant[|｜]>)""",
    re.X,
)
_END_OF_TURN = re.compile(
    r"""(?:<[|｜](?:eo[tms]\w*|im_end|end[_▁]?of[_▁]?(?:text|turn|sentence))[|｜]>
    | <end_of_turn> | <turn\|> | <eos>)(?=\s*(?:<|\Z))""",
    re.X,
)
# The tokens around the answer in the Harmony format of gpt-oss.
_FINAL_CHANNEL_FRAME = re.compile(
    r"""\A(?:<\|start\|>assistant)?<\|channel\|>final(?:\s*<\|constrain\|>\w+)?<\|message\|>
    | <[|｜](?:\w*end|return)[|｜]>\Z""",
    re.X,
)
_CALL_TAG_NAME = r"(?:tool|function)[_▁]?(?:calls?|use|code|request|response|results?|outputs?)"
MARKER = re.compile(
    rf"""</?[|｜][^\s<>|｜]{{2,40}}(?:[|｜][\w▁]*)?> | <[\w▁]{{2,40}}[|｜]>  # a special token, of any model
    | </?(?:\w+[:_])?{_CALL_TAG_NAME}>  | \[/?(?:END_)?(?-i:TOOL_[A-Z_]+)\] | ```{_CALL_TAG_NAME}
    | ✿[A-Z]+✿:? | <tools>(?=\s*(?:[{{\[]|\Z))
    | (?:<[|｜]|<(?:start_)?(?:tool|function)|(?-i:\[TOOL)|```tool|✿\w)[\w▁|｜]*+\Z  # a truncated marker
    | (?=<(?:[|｜]\w+[|｜]|\w+:)?(?:function|invoke|tool)(?:=|\s+name=))  # the tag is the call itself
    | (?<![\w-])(?-i:(?=call:[\w.-]++\{{|[\w-]++\[(?:CALL_ID\]|ARGS\](?:\{{|\Z))))  # the header is the call
    """,
    re.I | re.X,
)
# Inline code, a string argument of a Python call, or the start of a JSON object or array.
_QUOTED_SPAN = re.compile(
    r"""(?<!`)(``?)[^`\n]++\1(?!`)
    | (?:[(,]\s*+\w++= | (?<=\w)\(\s*+ | (?<=["'\d]),\s*+)  # before an argument, with or without its name
      (?:("{3}|'{3})(?s:.*?)\2 | (["'])(?:\\.|[^\\\n])*?\3)
    | (?P<json>(?:\[\s*+)?\{\s*+"|\[\s*+")""",
    re.X,
)


def strip_thinking(text: str) -> str:
    """Return `text` without thinking blocks, turn delimiters, and anything after the end-of-turn token."""
    text = _ROLE_HEADER.sub("", text).strip()
    # Some chat templates write the opening tag, so the reply has only the closing tag, unless it is a call.
    closing_tag = None if _CALL_START.match(text) else _END_OF_THINKING.search(mask_quoted_spans(text))
    if closing_tag and not THINKING_BLOCK.search(text, 0, closing_tag.end()):
        text = text[closing_tag.end() :].lstrip()
    for _ in range(MAX_PARSE_ATTEMPTS):
        if not (block := _find_thinking_block(text)):
            break
        text = (text[: block.start()] + text[block.end() :]).lstrip()
    turn_ends = (match.start() for match in _END_OF_TURN.finditer(mask_quoted_spans(text)))
    # Cut at the first end-of-turn token that is not inside a closed code fence.
    for position in turn_ends:
        if not is_in_code_fence(text, position) or "```" not in text[position:]:
            text = text[:position]
            break
    text = text.strip() if "<s>" in text else text.strip().removesuffix("</s>")
    return _FINAL_CHANNEL_FRAME.sub("", text).strip()


def _find_thinking_block(text: str) -> re.Match[str] | None:
    """Find the first block that is outside code fences and before any call, whose arguments may contain such
    tags.
    """
    if block := THINKING_BLOCK.match(text):
        return block
    masked_text = mask_quoted_spans(text)
    marker = MARKER.search(masked_text)
    for boundary in _SENTENCE_BOUNDARY.finditer(
        masked_text, 0, marker.start() + 1 if marker else len(masked_text)
    ):
        if (block := THINKING_BLOCK.match(text, boundary.end())) and not is_in_code_fence(
            text, boundary.end()
        ):
            return block
    return None


def mask_quoted_spans(text: str) -> str:
    """Replace the contents of inline code, JSON values and Python string arguments in `text` with spaces.

    The result has the same length, so its offsets are valid in `text`.
    """
    segments, copied_end, position, failure_count = [], 0, 0, 0
    while failure_count < MAX_PARSE_ATTEMPTS and (match := _QUOTED_SPAN.search(text, position)):
        position = match.end()
        try:
            position = LENIENT_JSON_DECODER.raw_decode(text, match.start())[1] if match["json"] else position
        except ValueError, RecursionError:
            failure_count += 1
            continue
        mask_start = match.end() if match["json"] else match.start() + 1
        segments += [text[copied_end:mask_start], " " * (position - 1 - mask_start)]
        copied_end = position - 1
    return "".join(segments) + text[copied_end:]


def is_in_code_fence(text: str, position: int) -> bool:
    """Return whether `position` is inside a fenced code block of `text`."""
    return text.count("```", 0, position) % 2 == 1


def find_first_marker(text: str) -> re.Match[str] | None:
    """Return the match of the first marker in `text` that is not quoted, or None."""
    return MARKER.search(mask_quoted_spans(text))
