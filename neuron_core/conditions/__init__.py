"""The condition language of planner rules, policies and guarantees: a parser and an interpreter, without
`eval`.
"""

from neuron_core.conditions.expression import Expression, parse_expression
from neuron_core.conditions.interpreter import EvaluationError
from neuron_core.conditions.parser import ConditionError

__all__ = ["ConditionError", "EvaluationError", "Expression", "parse_expression"]
