"""Tests of pydantic models as the schemas of a workflow's inputs, outputs and fields."""

import json
import sys
from datetime import date
from decimal import Decimal

import pytest

from neuron_core import UsageError
from solvers.tabular import read_records
from synapse_workers import InvalidInput, Workflow, check_workflow, load_workflow
from synapse_workers.testing import TestClient

MODELS_MODULE = """
    from datetime import date
    from decimal import Decimal
    from typing import Literal
    from pydantic import BaseModel, Field, SecretStr, computed_field, field_validator, model_validator

    class Line(BaseModel):
        price: Decimal = Field(gt=0)

    class Invoice(BaseModel):
        number: str = Field(alias="no")
        total: Decimal = Field(ge=0)
        currency: Literal["EUR", "USD"] = "EUR"
        due: date | None = None
        lines: list[Line] = []

        @field_validator("number")
        @classmethod
        def uppercase_number(cls, number):
            return number.upper()

        @model_validator(mode="after")
        def validate_total(self):
            if self.lines and sum(line.price for line in self.lines) != self.total:
                raise ValueError("the lines do not add up to the total")
            return self

    class Doubled(BaseModel):
        total: int

        @field_validator("total")
        @classmethod
        def double(cls, total):
            return total * 2

        @computed_field
        def even(self) -> bool:
            return True

    class Capped(BaseModel):
        total: int

        @field_validator("total")
        @classmethod
        def cap(cls, total):
            return min(total, 6)

        @computed_field
        def even(self) -> bool:
            return True

    class Tree(BaseModel):
        size: Decimal
        branches: list["Tree"] = []

    class Login(BaseModel):
        password: SecretStr | None
"""
ROLES_MODULE = """
    from models import Doubled, Invoice

    def read_total(doubled: Doubled):
        return {"got": doubled.total}

    def read_bill_total(bill: Doubled, note: str):
        return {"got": bill.total}

    def make_doubled():
        return Doubled(total=1)

    def echo_invoice(invoice: Invoice):
        return invoice

    def pay(invoice: Invoice):
        return {"paid": repr(invoice.total), "due": repr(invoice.due), "twice": invoice.total * 2}

    def find():
        return Invoice(no="a", total="150.10")

    def refund(amount: float):
        return "refunded"

    def echo_payload(payload):
        return payload
"""
GATED_WORKFLOW_PREFIX = """
    routes = ["first -> gate", "gate -> pay [when=large]", "gate -> complete [when=small]", "pay -> complete"]
    [roles.gate]
    rules = [
      { when = "total > 100 and currency == 'EUR'", outcome = "large" },
      { when = "total <= 100 or currency == 'USD'", outcome = "small" },
    ]
    [roles.pay]
    call = "roles:pay"
    input = "models:Invoice"
    approval = true
    [roles.first]
"""
FUNCTION_WORKFLOW = (
    f'input = "models:Invoice"\n{GATED_WORKFLOW_PREFIX}call = "roles:echo_invoice"\noutput = "models:Invoice"'
)
LLM_WORKFLOW = f'{GATED_WORKFLOW_PREFIX}prompt = "Read it."\noutput = "models:Invoice"'


@pytest.fixture
def write_workflow(write_project):
    """Return a function that writes a workflow with its two modules, and returns its path."""
    return lambda text, models=MODELS_MODULE: write_project(text, models=models, roles=ROLES_MODULE)


def make_one_role_workflow(role_keys, top_level_keys=""):
    return f'{top_level_keys}\nroutes = ["a -> complete"]\n[roles.a]\n{role_keys}'


@pytest.mark.parametrize("total", ["100.10", "100.00000000000000000001", "12345678901234567890.12", "101"])
def test_decimal_keeps_all_digits_through_conditions_waits_and_functions(write_workflow, total):
    with TestClient() as client:
        run_id = client.submit(
            write_workflow(FUNCTION_WORKFLOW), {"no": "a1", "total": total, "due": date(2030, 1, 2)}
        )
        client.approve(run_id)
        run = client.get(run_id)
    assert run.output["paid"] == repr(Decimal(total))
    assert run.output["due"] == "datetime.date(2030, 1, 2)"
    assert Decimal(str(run.output["twice"])) == Decimal(total) * 2
    assert f'"total": {total},' in run.to_json()


def test_input_is_stored_normalized(write_workflow):
    with TestClient() as client:
        path = write_workflow(FUNCTION_WORKFLOW)
        load_workflow(path)
        for payload in (
            {"no": "a1", "total": "5", "other": 1},
            sys.modules["models"].Invoice(no="a1", total=5),
        ):
            run = client.get(client.submit(path, payload))
            assert (
                run.input
                == run.output
                == {"no": "A1", "total": 5, "currency": "EUR", "due": None, "lines": []}
            )
        with pytest.raises(InvalidInput, match="the lines do not add up"):
            client.submit(path, {"no": "a", "total": 1, "lines": [{"price": 2}]})
        with pytest.raises(
            InvalidInput, match=r'"no" is required but missing; "lines\[0\].price": .* than 0'
        ):
            client.submit(path, {"total": 1, "lines": [{"price": 0}]})


def test_validator_message_is_sent_back_to_llm(write_workflow):
    lines = [{"price": 0.1}, {"price": 0.2}]
    invalid_reply, valid_reply = ({"no": "a", "total": total, "lines": lines} for total in (0.4, 0.3))
    with TestClient(replies={"first": [invalid_reply, valid_reply]}) as client:
        run = client.get(client.submit(write_workflow(LLM_WORKFLOW)))
        first_request, second_request = client.requests["first"]
    assert (run.output["no"], run.output["total"], run.output["currency"]) == ("A", 0.3, "EUR")
    assert (
        "Rejected" in second_request.messages[-1].text and "do not add up" in second_request.messages[-1].text
    )
    assert first_request.reply_schema["properties"]["total"] == {"type": "number", "minimum": 0}
    assert "x-" not in first_request.system


def test_long_number_in_reply_keeps_its_digits(write_workflow):
    with TestClient(replies={"first": ['{"no": "a", "total": 100.00000000000000000001}']}) as client:
        assert client.get(client.submit(write_workflow(LLM_WORKFLOW))).status == "waiting"


def test_rules_see_normalized_output(write_workflow):
    rules = 'rules = [{ when = "total == 6 and even" }]'
    path = write_workflow(
        make_one_role_workflow(
            f'call = "roles:echo_payload"\noutput = "models:Capped"\ncarry = ["id"]\n{rules}'
        )
    )
    with TestClient() as client:
        run = client.get(client.submit(path, {"total": 9, "id": 7}))
        assert run.output == {"total": 6, "even": True, "id": 7}
        rejected = client.get(client.submit(path, {"total": "x"}))
    assert (rejected.status, rejected.steps[0].attempts) == ("failed", 1)
    assert 'its output does not fit its schema: "total"' in rejected.error


def test_role_input_is_validated_but_not_changed(write_workflow):
    path = write_workflow(
        make_one_role_workflow('input = "models:Invoice"\nrules = [{ when = "total > 1" }]')
    )
    with TestClient() as client:
        assert client.get(client.submit(path, {"no": "a", "total": "1.5"})).output == {
            "no": "a",
            "total": 1.5,
        }
        run = client.get(client.submit(path, {"no": "a", "total": 2, "lines": [{"price": 1}]}))
    assert run.status == "failed" and "do not add up" in run.error


def test_model_may_be_nested_or_recursive(write_workflow):
    path = write_workflow(
        make_one_role_workflow("rules = [{}]", 'input = { bills = ["models:Invoice"], tree = "models:Tree" }')
    )
    tree = {"size": "1.0", "branches": [{"size": "2.50"}]}
    with TestClient() as client:
        run = client.get(client.submit(path, {"bills": [{"no": "a", "total": 1}], "tree": tree}))
        with pytest.raises(InvalidInput, match=r'"bills\[1\]": the lines'):
            bad = {"no": "b", "total": 1, "lines": [{"price": 2}]}
            client.submit(path, {"bills": [run.output["bills"][0], bad], "tree": tree})
    assert run.output["bills"][0]["no"] == "A"
    assert str(run.output["tree"]["branches"]) == "[{'size': 2.50, 'branches': []}]"


def test_run_keeps_pinned_schema_and_uses_current_validators(write_workflow):
    text = make_one_role_workflow('call = "roles:echo_payload"\noutput = "models:Invoice"\napproval = true')
    with TestClient() as client:
        old = load_workflow(write_workflow(text))
        valid_run_id, invalid_run_id = (
            client.submit(old, {"no": number, "total": 1}) for number in ("a", "barred")
        )
        stricter = MODELS_MODULE.replace("due: date | None = None", "iban: str")
        new = load_workflow(
            write_workflow(text, stricter.replace("return number", "assert len(number) < 5; return number"))
        )
        client.start_worker(new)
        for run_id in (valid_run_id, invalid_run_id):
            client.approve(run_id)
        assert old.version != new.version
        assert Workflow.model_validate_json(old.stored_json).version == old.version
        assert [client.get(run_id).status for run_id in (valid_run_id, invalid_run_id)] == [
            "completed",
            "failed",
        ]


def test_checker_uses_model_schema_and_imports_no_role_code(write_workflow):
    report = check_workflow(load_workflow(write_workflow(LLM_WORKFLOW)))
    assert report.proved and not report.findings
    assert "roles" not in sys.modules
    [gap] = check_workflow(
        load_workflow(write_workflow(LLM_WORKFLOW.replace("total <= 100", "total < 100")))
    ).findings
    assert gap.example["total"] == 100


def test_input_file_is_validated_by_model(write_workflow, tmp_path):
    (file := tmp_path / "in.csv").write_text('no,total,due\na,"1,234.50",2030-01-02\nb,1,soon\n')
    valid_record, bad = read_records(file, load_workflow(write_workflow(FUNCTION_WORKFLOW)).input)
    assert str(valid_record.payload["total"]) == "1234.50"
    assert '"due"' in bad.error


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("models:Invoce", 'Did you mean "models:Invoice"'),
        ("modls:Invoice", "Put modls.py beside"),
        ("roles:pay", "is not a pydantic model"),
        ("models:Login", '"password" is a secret'),
        ("Invoice", 'such as "models:Invoice"'),
    ],
)
def test_invalid_model_reference_is_rejected_with_line(write_workflow, name, expected_message):
    with pytest.raises(UsageError, match=rf"flow.toml:5: .*{expected_message}"):
        load_workflow(write_workflow(make_one_role_workflow(f"rules = [{{}}]\noutput = {json.dumps(name)}")))


def test_value_is_transformed_once_on_entry(write_workflow):
    path = write_workflow(
        make_one_role_workflow('prompt = "Read it."\noutput = "models:Doubled"', 'input = "models:Doubled"')
    )
    with TestClient(replies={"a": [{"total": 5}]}) as client:
        run = client.get(client.submit(path, {"total": 1}))
        assert (run.input["total"], run.output["total"]) == (2, 10)
        with pytest.raises(InvalidInput, match='changes "total" each time'):
            client.submit(path, sys.modules["models"].Doubled(total=1))


@pytest.mark.parametrize(
    ("top_level_keys", "role_keys"),
    [
        ('input = "models:Doubled"', 'call = "roles:read_total"'),
        ('input = "models:Doubled"', 'call = "roles:echo_payload"\noutput = "models:Doubled"'),
        ('input = { bill = "models:Doubled", note = "string" }', 'call = "roles:read_bill_total"'),
        (
            'input = { bill = "models:Doubled", note = "string" }',
            'rules = [{ tool = "roles:read_bill_total" }]',
        ),
        ("", 'call = "roles:make_doubled"\noutput = "models:Doubled"'),
    ],
)
def test_step_fails_instead_of_transforming_value_twice(write_workflow, top_level_keys, role_keys):
    with TestClient() as client:
        payload = {"total": 1, "bill": {"total": 1}, "note": ""}
        run = client.wait(
            client.submit(write_workflow(make_one_role_workflow(role_keys, top_level_keys)), payload)
        )
    assert run.status == "failed" and 'total" each time that it runs' in run.error


def make_models_module(field):
    """Return `MODELS_MODULE` with `Doubled` redefined to have the body `field`."""
    return f"""{MODELS_MODULE}
    import ipaddress, pathlib, re, uuid
    from collections import OrderedDict, deque
    from collections.abc import Sequence
    from typing import Annotated
    from pydantic import AliasChoices, HttpUrl, PlainSerializer, field_serializer, model_serializer

    class Doubled(BaseModel):
        {field}
"""


@pytest.mark.parametrize(
    "field",
    [
        'total: int = Field(validation_alias="Sum")',
        'total: int = Field(validation_alias=AliasChoices("Sum", "sum"), serialization_alias="sum")',
        'total: int = Field(alias="Sum"); url: HttpUrl | None = None; path: pathlib.Path | None = None; '
        "ip: ipaddress.IPv4Address | None = None; id: uuid.UUID | None = None; seen: Sequence[int] = (); "
        "queue: deque[int] | None = None; by: OrderedDict[str, int] | None = None; "
        "like: re.Pattern | None = None",
    ],
)
def test_function_reads_stored_form_of_model(write_workflow, field):
    path = write_workflow(
        make_one_role_workflow('call = "roles:read_total"', 'input = "models:Doubled"'),
        make_models_module(field),
    )
    with TestClient() as client:
        assert client.get(client.submit(path, {"Sum": 2})).output == {"got": 2}


@pytest.mark.parametrize(
    ("field", "expected_message"),
    [
        ("total: int = Field(0, exclude=True)", '"total" has exclude=True'),
        ('total: int = Field(serialization_alias="sum")', 'would be stored as "sum"'),
        ('day: date; show = field_serializer("day")(lambda self, day: f"{day:%d/%m}")', "the serializer"),
        ("days: list[Annotated[date, PlainSerializer(lambda day: day.year)]]", "the serializer"),
        ("day: date; show = model_serializer(lambda self: {})", "the serializer"),
    ],
)
def test_model_that_cannot_round_trip_is_rejected(write_workflow, field, expected_message):
    with pytest.raises(UsageError, match=f"flow.toml:1: .*{expected_message}"):
        load_workflow(
            write_workflow(
                make_one_role_workflow("rules = [{}]", 'input = "models:Doubled"'), make_models_module(field)
            )
        )


def test_policy_compares_decimal_from_tool_result(write_workflow):
    policy = 'policies = [{ tool = "refund", require = "amount <= results.find.total" }]'
    path = write_workflow(
        make_one_role_workflow(f'prompt = "Refund."\ntools = ["roles:find", "roles:refund"]\n{policy}')
    )
    replies = [["find", {}], ["refund", {"amount": 150.11}], ["refund", {"amount": 150.1}], "Done."]
    with TestClient(replies={"a": replies}) as client:
        client.get(client.submit(path))
        _, lookup_result, rejected, allowed = (request.messages[-1].text for request in client.requests["a"])
    assert "150.10" in lookup_result and "refund requires" in rejected and "refunded" in allowed
