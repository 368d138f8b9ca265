"""The pydantic model of a workflow file.

The model's JSON is stored with each run, and its hash is the workflow's version. Field names are TOML keys,
and renaming or reordering a field would change every stored version.
"""

import hashlib
import re
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from neuron_core.errors import UsageError
from neuron_core.schema.pydantic_models import MODEL_KEYWORD
from neuron_core.schema.shorthand import PayloadSchema
from synapse_workers.cron import find_timezone, get_next_fire_time
from synapse_workers.durations import Duration, parse_duration
from synapse_workers.workflow.guarantees import Guarantee, GuaranteeIndex
from synapse_workers.workflow.role import Role
from synapse_workers.workflow.role_config import (
    POOLS,
    AggregateConfig,
    ApprovalConfig,
    FinishConfig,
    ForEachConfig,
    LimitConfig,
    PolicyConfig,
    Pool,
    RulebookConfig,
    RuleConfig,
    SolveConfig,
)
from synapse_workers.workflow.section import ConfigSection, Name
from synapse_workers.workflow.wait_config import WaitConfig
from synapse_workers.workflow.workflow_tree import attach_descendants

# The models of a role's tables are re-exported, so that one import covers a whole definition.
__all__ = [
    "COMPLETE",
    "POOLS",
    "START",
    "AggregateConfig",
    "ApprovalConfig",
    "FinishConfig",
    "ForEachConfig",
    "LimitConfig",
    "McpServerConfig",
    "ModelSettings",
    "PolicyConfig",
    "Pool",
    "Role",
    "Route",
    "RuleConfig",
    "RulebookConfig",
    "Schedule",
    "SolveConfig",
    "TokenPrice",
    "Workflow",
]

# The reserved route endpoints: `start` supplies the run's input, and `complete` receives its output.
START, COMPLETE = "start", "complete"
# `[when=*]` matches every ordinary outcome.
WILDCARD = "*"

_ROUTE_PATTERN = re.compile(
    r"""\s*([^\s>]+?)\s*(?:--?>|→)\s*([^\s\[>,]+)\s*"""
    r"""(?:\[\s*when\s*=\s*["']?([^\]"'=,|]+?)["']?\s*\])?[\s,;]*""",
    re.IGNORECASE,
)


class Route(ConfigSection):
    """An edge of the workflow graph, written `"source -> target [when=outcome]"`.

    Attributes:
        when: The outcome that the route takes. With None, it takes every ordinary outcome of `source`.
        is_wildcard: Whether the route is written with `[when=*]`, which declares that it is also meant for
            outcomes that have their own route. Its `when` is None.
        source: The role that the route leaves, or `start`.
        target: The role that receives the payload, or `complete`.
    """

    source: str
    target: str
    when: str | None = None
    is_wildcard: bool = False

    shorthand_schema: ClassVar = {"type": "string", "pattern": "->|→"}

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not (match := _ROUTE_PATTERN.fullmatch(value)):
            raise ValueError(f'"{value}" is not a route. Write one "a -> b" or "a -> b [when=outcome]"')
        source, target, when = match.groups()
        condition = {"is_wildcard": True} if when == WILDCARD else {"when": when}
        return {"source": source, "target": target, **condition}

    @property
    def label(self) -> str | None:
        """The value that is written in `[when=...]`, or None for a plain route."""
        return self.when or (WILDCARD if self.is_wildcard else None)

    def __str__(self) -> str:
        return f"{self.source} -> {self.target}" + (f" [when={self.label}]" if self.label else "")


class McpServerConfig(ConfigSection):
    """An `[mcp.NAME]` table: an MCP server that is started with `command` or reached at `url`.

    `${NAME}` in `env` and `headers` is expanded from the worker's environment, so that no secret is stored.

    Attributes:
        command: The program that serves over standard input and output, and its arguments.
        url: The server's HTTP endpoint.
        env: The environment variables of `command`.
        headers: The HTTP headers to send to `url`.
        timeout: The timeout of one request.
    """

    command: tuple[str, ...] | None = None
    url: str | None = None
    env: dict[str, str] = {}
    headers: dict[str, str] = {}
    timeout: Duration = 30

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set exactly one of command and url")
        return self


class TokenPrice(ConfigSection):
    """The price of a million input tokens and of a million output tokens, in any currency.

    Attributes:
        input: The price of a million input tokens.
        output: The price of a million output tokens.
    """

    input: float = Field(ge=0)
    output: float = Field(ge=0)


class ModelSettings(ConfigSection):
    """A `[models.NAME]` table: one model's endpoint, its price and its fleet-wide limits.

    Attributes:
        base_url: The URL of the model's API.
        api_key_env: The environment variable of the worker that holds the API key.
        concurrency: The maximum number of requests at the same time.
        per_minute: The maximum number of requests in a minute.
        price: The price of its tokens.
    """

    base_url: str | None = None
    api_key_env: str | None = None
    concurrency: int | None = Field(None, ge=1)
    per_minute: float | None = Field(None, gt=0)
    price: TokenPrice | None = None


class Schedule(ConfigSection):
    """When runs start automatically: at an interval (`every`) or by a `cron` expression.

    Attributes:
        input: The input of each scheduled run.
        each_host: Start one run for each host that has joined the workflow, instead of one in total.
        timezone: The time zone of `cron`. The default is UTC.
        every: The interval between runs.
        cron: A cron expression for the start times.
    """

    every: Duration | None = None
    cron: str | None = None
    input: dict[str, Any] = {}
    each_host: bool = False
    timezone: str | None = None

    shorthand_schema: ClassVar = {
        "type": ["string", "number"],
        "description": "The value of `every` or of `cron`.",
    }

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        if isinstance(value, dict | Schedule):
            return value
        is_cron = isinstance(value, str) and (len(value.split()) == 5 or "*" in value or "@" in value)
        return {"cron": value} if is_cron else {"every": parse_duration(value)}

    @model_validator(mode="after")
    def _validate_trigger(self) -> Self:
        if (self.every is None) == (self.cron is None):
            raise ValueError("set exactly one of every and cron")
        if self.every and self.timezone:
            raise ValueError("an interval has no time zone. For a time of day, give cron in its place")
        return self

    @field_validator("cron")
    @classmethod
    def _validate_cron(cls, expression: str | None) -> str | None:
        if expression is not None:
            get_next_fire_time(expression, 0)
        return expression

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        return name if name is None else str(find_timezone(name))


class Workflow(ConfigSection):
    """A workflow definition: roles, and the routes between them. `load_workflow` reads one from a file.

    Attributes:
        name: The name of the workflow's runs and queues. The default is the file's stem.
        description: Free text.
        schedule: When `synapse beat` starts runs.
        input: The schema of a run's input.
        labels: Expressions on the input, by whose values runs can be searched.
        routes: The edges between roles, as a list or as text with one on each line.
        roles: The roles, by name.
        mcp: The MCP servers, by name.
        models: The settings of each model, by `PROVIDER:NAME`.
        retention: How long finished runs are kept. It overrides the fleet's setting.
        guarantees: The safety properties that must hold in every run.
    """

    name: Name
    description: str = ""
    schedule: Schedule | None = None
    input: PayloadSchema | None = None
    labels: dict[Name, str] = Field({}, max_length=16)
    routes: tuple[Route, ...]
    roles: dict[Name, Role] = Field(min_length=1)
    mcp: dict[Name, McpServerConfig] = {}
    models: dict[str, ModelSettings] = {}
    retention: Duration | None = None
    guarantees: tuple[Guarantee, ...] = ()
    # Set by the loader: the workflow name in each file that a role refers to, and all descendants by name.
    child_names: dict[str, str] = {}
    children: dict[str, Workflow] = {}
    # The workflow file, whose directory holds the user's modules. It differs between machines, so it is not
    # stored.
    path: Path | None = Field(None, exclude=True)

    @field_validator("routes", mode="before", json_schema_input_type=tuple[Route, ...] | str)
    @classmethod
    def _split_route_lines(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [text for line in value.splitlines() if (text := line.partition("#")[0].strip())]

    @cached_property
    def stored_json(self) -> str:
        """The JSON that is stored for runs. It omits unset fields, so adding a field changes no version."""
        return self.model_dump_json(exclude_unset=True)

    @cached_property
    def version(self) -> str:
        """The hash of `stored_json`, to which each run is pinned."""
        return hashlib.sha256(self.stored_json.encode()).hexdigest()[:16]

    @cached_property
    def pydantic_model_names(self) -> frozenset[str]:
        """The `module:Class` references of the pydantic models that the workflow's schemas use."""
        return frozenset(re.findall(f'"{MODEL_KEYWORD}":"([^"]+)"', self.stored_json))

    @cached_property
    def workflow_tree(self) -> dict[str, Workflow]:
        """This workflow and all its descendants by name, each as it would be loaded from its own file."""
        workflows = {self.name: self, **self.children}
        return {self.name: self} | {name: attach_descendants(workflows, name) for name in self.children}

    def get_child(self, file: str) -> Workflow:
        """Return the child workflow that a role refers to as `file`.

        Raises:
            UsageError: If the loader has not resolved `file`, because this workflow was not read from a file.
        """
        if file not in self.child_names:
            raise UsageError(f"{self.name} names the workflow {file}, so it must be loaded from a file.")
        return self.workflow_tree[self.child_names[file]]

    @cached_property
    def waits(self) -> dict[str, WaitConfig]:
        """The `wait` table of each wait role, by role name."""
        return {name: role.wait for name, role in self.roles.items() if role.wait}

    @cached_property
    def guarantee_index(self) -> GuaranteeIndex:
        """The workflow's guarantees, indexed for taint tracking."""
        return GuaranteeIndex(self)

    @cached_property
    def directory(self) -> str:
        """The workflow file's directory, or "". It distinguishes same-named workflows on one machine."""
        return str(self.path.resolve().parent).encode(errors="replace").decode() if self.path else ""

    @cached_property
    def outgoing_routes(self) -> dict[str, list[Route]]:
        """The routes that leave each role, by role name."""
        routes: dict[str, list[Route]] = {name: [] for name in self.roles}
        for route in self.routes:
            routes.setdefault(route.source, []).append(route)
        return routes

    @cached_property
    def source_roles(self) -> dict[str, list[str]]:
        """For each role, the roles that have a route to it. A window waits for all of them."""
        sources: dict[str, dict[str, None]] = {name: {} for name in self.roles}
        for route in self.routes:
            sources.setdefault(route.target, {})[route.source] = None
        return {name: list(names) for name, names in sources.items()}

    @cached_property
    def entry_roles(self) -> list[str]:
        """The roles that receive a run's input: those with no incoming route, or with one from `start`."""
        return [
            name for name in self.roles if not self.source_roles[name] or START in self.source_roles[name]
        ]
