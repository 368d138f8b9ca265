"""A guarded agent loop: a planner proposes each step, and rules approve it before it runs."""

from neuron_core.contract import CompletionEnvelope, RunEvent, RunRequest
from neuron_core.engine.evaluator import Evaluator
from neuron_core.engine.host import Host
from neuron_core.engine.loop import Engine
from neuron_core.error_text import escape_unprintable, to_single_line
from neuron_core.errors import SynapseError, UsageError
from neuron_core.memory import Exchange
from neuron_core.models import Model, ModelError, load_model
from neuron_core.planners.base import Planner
from neuron_core.planners.neuro import NeuroPlanner
from neuron_core.planners.symbolic import SymbolicPlanner, SymbolicRule
from neuron_core.rules.allowed_tools import AllowedToolsRule
from neuron_core.rules.base import Rule
from neuron_core.rules.finish import FinishRule
from neuron_core.rules.output_schema import OutputSchemaRule
from neuron_core.rules.policy import PolicyRule
from neuron_core.rules.redundant_call import RedundantSuccessfulToolCallRule
from neuron_core.rules.token_budget import PlannerTokenBudgetRule
from neuron_core.rules.tool_schema import ToolSchemaValidationRule
from neuron_core.state import RunState
from neuron_core.steps import CompletionStep, Rejection, RunStopped, Step, ToolStep
from neuron_core.text_files import read_text
from neuron_core.tools.base import BaseTool, ToolResult
from neuron_core.tools.files import file_tools
from neuron_core.tools.function import tool
from neuron_core.tools.idempotency import idempotency_key
from neuron_core.tools.mcp import McpServer

__all__ = [
    "AllowedToolsRule",
    "BaseTool",
    "CompletionEnvelope",
    "CompletionStep",
    "Engine",
    "Evaluator",
    "Exchange",
    "FinishRule",
    "Host",
    "McpServer",
    "Model",
    "ModelError",
    "NeuroPlanner",
    "OutputSchemaRule",
    "Planner",
    "PlannerTokenBudgetRule",
    "PolicyRule",
    "RedundantSuccessfulToolCallRule",
    "Rejection",
    "Rule",
    "RunEvent",
    "RunRequest",
    "RunState",
    "RunStopped",
    "Step",
    "SymbolicPlanner",
    "SymbolicRule",
    "SynapseError",
    "ToolResult",
    "ToolSchemaValidationRule",
    "ToolStep",
    "UsageError",
    "escape_unprintable",
    "file_tools",
    "idempotency_key",
    "load_model",
    "read_text",
    "to_single_line",
    "tool",
]
