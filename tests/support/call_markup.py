"""Sample replies in which open-weight models write a tool call as text, and the tool that they call."""


def weather(city: str, days: int = 1, metric: bool = True, hours: list[int] | None = None) -> str: ...


JSON_ARGUMENTS = '{"city": "Oslo", "days": 2}'
JSON_CALL = f'{{"name": "weather", "arguments": {JSON_ARGUMENTS}}}'
PYTHON_CALL = 'weather(city="Oslo", days=2)'
TAGGED_CALL = (
    "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
)
_DEEPSEEK_TEMPLATE = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
# The same call of `weather`, in the markup of each model family.
FORMS = {
    "qwen": f"<tool_call>\n{JSON_CALL}\n</tool_call>",
    "qwen opened by the template": f"{JSON_CALL}\n</tool_call>",
    "qwen coder": f"Let me look.\n\n<tool_call>\n{TAGGED_CALL}\n</tool_call>",
    "qwen coder bare": f"{TAGGED_CALL}\n</tool_call>",
    "qwen coder fenced": f"```xml\n{TAGGED_CALL}\n```",
    "llama 3": f"<|python_tag|>{JSON_CALL.replace('arguments', 'parameters')}<|eom_id|>",
    "llama 3 function": f"<function=weather>{JSON_ARGUMENTS}</function><|eot_id|>",
    "llama 3 built in": '<|python_tag|>weather.call(city="Oslo", days=2)',
    "llama list": f"[{PYTHON_CALL}]",
    "llama 4": f"<|python_start|>[{PYTHON_CALL}]<|python_end|><|eot|>",
    "llama 4 json": f"<|python_start|>{JSON_CALL}<|python_end|>",
    "mistral": f"[TOOL_CALLS][{JSON_CALL}]",
    "mistral 11": f"[THINK]Look it up.[/THINK][TOOL_CALLS]weather[ARGS]{JSON_ARGUMENTS}",
    "mistral with id": f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{JSON_ARGUMENTS}",
    "mistral bare": f"[TOOL_CALLS]weather{JSON_ARGUMENTS}",
    "deepseek 3": _DEEPSEEK_TEMPLATE.format(f"function<｜tool▁sep｜>weather\n```json\n{JSON_ARGUMENTS}\n```"),
    "deepseek 3.1": _DEEPSEEK_TEMPLATE.format(f"weather<｜tool▁sep｜>{JSON_ARGUMENTS}")
    + "<｜end▁of▁sentence｜>",
    "deepseek 3.2": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "gemma 3": f"I will check.\n```tool_code\nprint(default_api.{PYTHON_CALL})\n```\nOne moment.",
    "function gemma": "<start_function_call>"
    "call:weather{city:<escape>Oslo<escape>,days:2}<end_function_call>",
    "gemma 4": "<|channel>thought\nHm.<channel|>"
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "glm": "<tool_call>weather\n<arg_key>city</arg_key><arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    f"<|tool_call_argument_begin|>{JSON_ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.weather <|constrain|>json<|message|>{JSON_ARGUMENTS}<|call|>",
    "qwen in the prompt's own tag": f"<tools>\n{JSON_CALL}\n</tools>",
    "qwen agent": f"✿FUNCTION✿: weather\n✿ARGS✿: {JSON_ARGUMENTS}\n✿RESULT✿: Rain.",
    "llama list among prose": f"Let me look.\n[{PYTHON_CALL}]\nOne moment.",
    "llama list after its header": f"<|header_start|>assistant<|header_end|>\n\n[{PYTHON_CALL}]<|eot|>",
    "mistral without special tokens": f"weather{JSON_ARGUMENTS}",
    "mistral opened by the template": f"weather[ARGS]{JSON_ARGUMENTS}",
    "made-up result": f"<tool_call>{JSON_CALL}</tool_call><tool_response>Rain.</tool_response>It rains.",
}
