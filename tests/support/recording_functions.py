"""The functions, tools and pydantic models that random workflows reference.

Each function records the values that it really received, fails at random, and returns random values for the
fields that its role's `output` declares.
"""

from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from neuron_core import idempotency_key, tool
from synapse_workers.runtime.current_step import current_attempt

SECRET, MODEL_TEXT, TRUSTED_TEXT, INJECTED_ERROR = "s3cr3t", "from-model", "trusted", "injected failure"

SmallInteger = Annotated[int, Field(ge=0, le=2)]
ClampedInteger = Annotated[SmallInteger, AfterValidator(lambda value: max(value, 1))]
# This validator is not idempotent, so it is used only where a value enters a workflow.
RotatedInteger = Annotated[SmallInteger, AfterValidator(lambda value: (value + 1) % 3)]


class Fields(BaseModel):
    """Accepts `x` under a second name, and has defaults for the other fields."""

    model_config = ConfigDict(populate_by_name=True)

    amount: SmallInteger = Field(alias="x")
    y: SmallInteger = 2
    tag: str = TRUSTED_TEXT


class ClampedFields(Fields):
    amount: ClampedInteger = Field(alias="x")


class OptionalFields(Fields):
    amount: SmallInteger = Field(2, alias="x")


class OptionalClampedFields(Fields):
    amount: ClampedInteger = Field(2, alias="x")


class RunInput(Fields):
    amount: RotatedInteger = Field(alias="x")
    xs: list[SmallInteger] = Field(default_factory=lambda: [1, 2], max_length=2)
    secret: str
    meta: dict


class Reply(Fields):
    amount: RotatedInteger = Field(alias="x")
    v: Literal["a", "b"]


class Order(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    count: RotatedInteger = Field(2, alias="n")
    tag: str = TRUSTED_TEXT


class Call(NamedTuple):
    """One execution of a function or a tool.

    Attributes:
        at: `ROLE` or `ROLE.TOOL`, as a guarantee names it.
        values: The arguments that the function received.
        key: The idempotency key, if the function took one.
    """

    run_id: str
    step_number: int
    at: str
    values: dict
    key: str | None


class CallRecorder:
    """Collects the calls in runs of `workflow` and its children, and chooses their results with `rng`."""

    current: CallRecorder

    def __init__(self, workflow, rng):
        self.workflows, self.rng, self.calls = workflow.workflow_tree, rng, []
        self._uses_idempotency_key = rng.random() < 0.5

    def record_call(self, values, tool_name=None):
        """Record that the running step's function, or its tool `tool_name`, got `values`. Return a result."""
        claim, rng = current_attempt.get().lease.claim, self.rng
        at = f"{claim.step.role}.{tool_name}" if tool_name else claim.step.role
        key = idempotency_key() if self._uses_idempotency_key else None
        self.calls.append(Call(claim.run_id, claim.step.number, at, values, key))
        role = self.workflows[claim.workflow].roles[claim.step.role]
        if rng.random() < 0.15:
            raise ValueError(f"{INJECTED_ERROR} on {values}")
        if role.prompt:
            return {"ok": True}
        fields = generate_fields(rng)
        if "tag" in values and rng.random() < 0.5:
            fields["tag"] = values["tag"]
        return {name: fields[name] for name in role.output["properties"]}


def generate_fields(rng):
    """Return a value that no model wrote for each field of a payload, chosen with `rng`."""
    return {
        "x": rng.randrange(3),
        "y": rng.randrange(3),
        "z": 0,
        "xs": [rng.randrange(3) for _ in range(rng.choice([0, 1, 2, 2]))],
        "tag": TRUSTED_TEXT,
        "secret": SECRET,
        "meta": {"secret": SECRET},
    }


def receive_payload(payload):
    return CallRecorder.current.record_call(dict(payload))


def receive_keywords(x: int = 2, y: int = 2, tag: str = TRUSTED_TEXT):
    return CallRecorder.current.record_call({"x": x, "y": y, "tag": tag})


def receive_model(payload: OptionalFields):
    return CallRecorder.current.record_call(payload.model_dump(by_alias=True))


def receive_clamped_model(payload: OptionalClampedFields):
    return CallRecorder.current.record_call(payload.model_dump(by_alias=True))


@tool(polls=True)
def credit(n: int = 2, tag: str = TRUSTED_TEXT):
    return CallRecorder.current.record_call({"n": n, "tag": tag}, "credit")


@tool(polls=True)
def refund(n: Decimal = Decimal(2), tag: str = TRUSTED_TEXT):
    return CallRecorder.current.record_call({"n": n, "tag": tag}, "refund")


@tool(polls=True)
def reserve(n: ClampedInteger = 2, tag: str = TRUSTED_TEXT):
    return CallRecorder.current.record_call({"n": n, "tag": tag}, "reserve")


def transfer(order: Order):
    return CallRecorder.current.record_call({"order": order.model_dump(by_alias=True)}, "transfer")
