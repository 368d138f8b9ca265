"""The pydantic models of a `[roles.NAME]` table and of the tables inside it.

Field names are TOML keys. Their names and their order are hashed into every workflow version, so neither may
change. `role.py` adds the properties that depend on the kind of role.
"""

from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from neuron_core.schema.shorthand import PayloadSchema
from neuron_core.tools.naming import CHILD_WORKFLOW_REFERENCE, get_short_name
from synapse_workers.durations import Duration
from synapse_workers.workflow.section import ConfigSection
from synapse_workers.workflow.wait_config import WaitConfig
lazy from solvers.rulebooks.loader import load_pinned_rules
lazy from solvers.rulebooks.rules import Rules

Pool = Literal["rules", "llm", "solver"]
POOLS: tuple[Pool, ...] = ("rules", "llm", "solver")


class RuleConfig(ConfigSection):
    """One of a symbolic role's ordered `rules`.

    Attributes:
        when: The condition under which the rule applies. Without one, it always applies.
        outcome: The step's outcome if this is the first rule that applies.
        tool: A tool to call, whose result becomes the output. Without one, the payload passes through.
        arguments: An expression or a literal for each argument of `tool`. By default it gets the payload.
    """

    when: str | None = None
    outcome: str = "done"
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class PolicyConfig(ConfigSection):
    """Preconditions on the calls of one tool, which the engine enforces as a `PolicyRule`.

    Attributes:
        tool: The tool's short name, without its module or server.
        require: A condition that each call must satisfy.
        after: The tools that must have succeeded before this one is called.
        grounded: The arguments whose values must come from the input or from a tool result.
        message: Appended to the reason of each rejection.
    """

    tool: str
    require: str | None = None
    after: tuple[str, ...] = ()
    grounded: tuple[str, ...] = ()
    message: str | None = None


class FinishConfig(ConfigSection):
    """Preconditions on the completion of an LLM role, which the engine enforces as a `FinishRule`.

    Attributes:
        after: The tools that must have succeeded first.
        require: A condition that must be true. It reads the output's fields by name.
        message: Appended to the reason of each rejection.
    """

    after: tuple[str, ...] = ()
    require: str | None = None
    message: str | None = None


class AggregateConfig(ConfigSection):
    """Makes a role a window, which opens when its first source arrives and emits `{source_role: payload}`.

    If `timeout` passes first, the outcome is `timeout` and the output lists the `missing` roles.

    Attributes:
        timeout: How long to wait for the other sources.
    """

    timeout: Duration = 60


class SolveConfig(ConfigSection):
    """The options of a solve role, whose output has the fields of `synapse solve --json`.

    Attributes:
        backend: The name of the solver backend.
        on_unverified: What to do with a formalization whose answer cannot be verified.
        max_proposals: How many formalizations the model may propose.
        agreement: How many formalizations must give the same answer.
        timeout: The timeout of one solver job.
    """

    backend: str = "z3"
    on_unverified: Literal["retry", "reject", "flag"] = "retry"
    max_proposals: int = Field(3, ge=1)
    agreement: int = Field(2, ge=1)
    timeout: Duration = 10


class RulebookConfig(ConfigSection):
    """The options of a rulebook role, whose output has the fields of `synapse decide --json`.

    With neither `text` nor `facts`, the payload's own fields are the facts.

    Attributes:
        file: The rulebook's path, relative to the workflow file.
        text: An expression for the text from which a model extracts facts.
        facts: An expression for an object of facts.
        pinned: The text of the rulebook's files by path. The loader adds it, so that a run keeps its rules.
    """

    file: str
    text: str | None = None
    facts: str | None = None
    pinned: SkipJsonSchema[dict[str, str]] = {}

    shorthand_schema: ClassVar = {"type": "string", "description": "The value of `file`."}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @property
    def rules(self) -> Rules:
        """The rules that are parsed from `pinned`."""
        return load_pinned_rules(self.file, tuple(self.pinned.items()))


class ForEachConfig(ConfigSection):
    """Makes a role a fan-out, which runs once for each item of a list.

    The role emits its payload plus the items' outputs, with the outcome `done`. If an item ends with an
    exceptional outcome other than `unverified`, the whole role ends with that outcome.

    Attributes:
        list: An expression for the list.
        item: The field that holds the item. An item's input is the payload plus this field, minus the list.
        into: The output field that holds the items' outputs, in order.
    """

    list: str
    item: str = "item"
    into: str = "results"

    shorthand_schema: ClassVar = {"type": "string", "description": "The value of `list`."}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"list": value} if isinstance(value, str) else value


class ApprovalConfig(ConfigSection):
    """Requires a person's approval. Without it, the step ends with the outcome `denied` or `timeout`.

    Attributes:
        tools: The tools of which each call needs approval. If empty, the step itself needs it.
        when: Limits approval to the payloads or, with `tools`, the arguments that satisfy this condition.
        timeout: How long to wait for a decision.
        assignee: An expression for the user or group that may decide. By default anybody may.
        show: Expressions whose values the approver sees. By default, the fields that `when` reads.
        form: The schema of the fields that the approver may correct.
    """

    tools: tuple[str, ...] = ()
    when: str | None = None
    timeout: Duration = 86400
    assignee: str | None = None
    show: tuple[str, ...] = ()
    form: PayloadSchema | None = None

    shorthand_schema: ClassVar = {"const": True, "description": "Requires approval of every step."}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {} if value is True else value


class LimitConfig(ConfigSection):
    """A fleet-wide limit on a role's concurrent steps, on its steps per minute, or on both.

    It applies separately to each value of the expression `key`, or to the whole role if there is no `key`.

    Attributes:
        key: An expression on the payload. Each of its values has its own limit.
        concurrency: The maximum number of steps that run at the same time.
        per_minute: The maximum number of steps that start in a minute.
    """

    key: str | None = None
    concurrency: int | None = Field(None, ge=1)
    per_minute: float | None = Field(None, ge=1e-6)

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if not (self.concurrency or self.per_minute):
            raise ValueError("set concurrency, per_minute or both")
        return self


class RoleConfig(ConfigSection):
    """The keys of one role.

    A tool is `module:function`, the name of a built-in, `mcp:SERVER[:TOOL]` or `workflow:FILE.toml`.

    Attributes:
        description: Free text.
        planner_mode: The role's kind. It is needed only if the other keys do not determine it.
        input: The schema of the payload.
        output: The schema of the output.
        carry: The payload fields to copy into the output, or `true` for all. An output field overrides them.
        call: The function to call, as `module:function`. With `rules`, the rules test its result.
        rules: Conditions that select the outcome. The first that is true applies.
        prompt: The model's instructions.
        examples: Few-shot pairs of a payload and its reply.
        model: The model, as `PROVIDER:NAME`. The default is `SYNAPSE_MODEL`.
        fallback_model: The model to use if `model` fails.
        outcome_field: The field of `output` whose value is the outcome.
        context_tokens: The size of the model's context window.
        sees: The payload fields that are sent to the model. By default, all.
        native_tools: Whether to use the provider's tool calls, instead of describing the tools in the prompt.
        temperature: The model's sampling temperature.
        max_tokens: The maximum length of each reply.
        thinking: Whether the model's reasoning is enabled.
        finish: Preconditions on the completion of an LLM role.
        memory: An expression on the payload: the key of the conversation that the step continues.
        stream: Whether the model's text is streamed.
        fallback: A function whose result is the output if no model is set or the model's run fails.
        tools: The tools that the role may call.
        policies: Preconditions on the calls of tools.
        evaluator: Custom rules, each as `module:name`.
        root: The directory to which the file tools are confined, relative to the workflow file.
        max_steps: The maximum number of proposals.
        max_rejections: The maximum number of consecutive rejections.
        tool_timeout: The timeout of one tool call.
        aggregate: Makes the role a window, which waits for all of its sources.
        solve: Makes the role a solve role.
        rulebook: Makes the role apply a rulebook.
        wait: Makes the role wait for signals or a timer.
        workflow: The path of a child workflow, relative to the workflow file.
        for_each: Runs the role once for each item of a list.
        approval: Requires a person's approval of the step or of tool calls.
        max_visits: A visit beyond this limit passes its payload through, with the outcome `exhausted`.
        timeout: The timeout of one attempt.
        retries: How often to retry. After that the outcome is `failed`, with `error` and `failed_role`.
        backoff: The delay before the first retry, which doubles with each retry.
        expires: How long a step may wait in its queue before it fails.
        host: An expression on the payload: the host that must run the step.
        state: An expression on the payload: the key of the role's state.
        limit: A fleet-wide limit on the role's concurrency or rate.
        repeatable: Whether work that `at_most` counts may be retried after an unknown result.
        dotfiles: Whether the file tools may use files and directories whose names begin with a dot.
    """

    description: str = ""
    planner_mode: Literal["symbolic", "llm"] | None = None
    input: PayloadSchema | None = None
    output: PayloadSchema | None = None
    carry: tuple[str, ...] | bool = False

    call: str | None = None
    rules: tuple[RuleConfig, ...] = ()

    prompt: str = ""
    examples: tuple[tuple[dict[str, Any], str | dict[str, Any]], ...] = ()
    model: str | None = None
    fallback_model: str | None = None
    outcome_field: str | None = None
    context_tokens: int | None = Field(None, ge=1)
    sees: tuple[str, ...] | None = None
    native_tools: bool | None = None
    temperature: float | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    thinking: bool | None = None
    finish: FinishConfig | None = None
    memory: str | None = None
    stream: bool = False
    fallback: str | None = None

    tools: tuple[str, ...] = ()
    policies: tuple[PolicyConfig, ...] = ()
    evaluator: tuple[str, ...] = ()
    root: str = "."
    max_steps: int = Field(10, ge=1)
    max_rejections: int = Field(3, ge=1)
    tool_timeout: Duration | None = None

    aggregate: AggregateConfig | None = None
    solve: SolveConfig | None = None
    rulebook: RulebookConfig | None = None
    wait: WaitConfig | None = None
    workflow: str | None = Field(None, min_length=1)
    for_each: ForEachConfig | None = None
    approval: ApprovalConfig | None = None
    max_visits: int | None = Field(None, ge=1)

    timeout: Duration = 300
    retries: int = Field(2, ge=0)
    backoff: Duration = 0.5
    expires: Duration | None = None
    host: str | None = None
    state: str | None = None
    limit: LimitConfig | None = None
    repeatable: bool = False
    dotfiles: bool = False

    @cached_property
    def exceptional_outcomes(self) -> frozenset[str]:
        """The outcomes that only a route with an explicit `when` takes."""
        optional_outcomes = {"denied": self.approval, "exhausted": self.max_visits}
        return frozenset(
            {
                "timeout",
                "unverified",
                "failed",
                *(name for name, is_enabled in optional_outcomes.items() if is_enabled),
            }
        )

    @cached_property
    def all_tools(self) -> tuple[str, ...]:
        """The role's tool allowlist: `tools`, plus the tools of `rules` that do not refer to one of those."""
        short_names = set(map(get_short_name, self.tools))
        has_whole_server = any(tool.startswith("mcp:") and tool.count(":") == 1 for tool in self.tools)
        rule_tools = [
            rule.tool
            for rule in self.rules
            if rule.tool and (":" in rule.tool or not (rule.tool in short_names or has_whole_server))
        ]
        return tuple(dict.fromkeys([*self.tools, *rule_tools]))

    @cached_property
    def function_references(self) -> tuple[str, ...]:
        """The `module:name` references to the user's code: functions, tools and evaluator rules."""
        references = (self.call, self.fallback, *self.evaluator, *self.all_tools)
        non_child_references = (name for name in references if name and name not in self.child_tools)
        return tuple(name for name in non_child_references if ":" in name and not name.startswith("mcp:"))

    @cached_property
    def child_tools(self) -> dict[str, str]:
        """The workflow file of each tool that is a child workflow, keyed by the tool's reference."""
        return {
            tool: match["file"]
            for tool in self.all_tools
            if (match := CHILD_WORKFLOW_REFERENCE.fullmatch(tool))
        }

    @property
    def child_files(self) -> list[str]:
        """The files of all workflows that the role can start, as its work or as tools."""
        return [self.workflow] if self.workflow else list(self.child_tools.values())
