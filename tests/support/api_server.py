"""Starts `synapse serve` as a subprocess for tests, and defines the workflows and model replies they use."""

import json
import re
import threading

import httpx2

from synapse_workers.ledger.users import PERMISSIONS
from tests.support.fleet import wait_until
from tests.support.scripted_model import make_streamed_reply, make_tool_call_reply

TOKEN = "open-sesame-42"
HOSTILE_REPLY = "<img src=x onerror=\"document.title='hacked'\"> Refunded."
LETTER = "Dear Ada,\n\n" + "| <b>Item</b> | Refund |\n" * 40 + "Yours, the shop"
# A test sets these events to release the second part, and then the end, of the streamed reply.
CONTINUE_STREAM, FINISH_STREAM = threading.Event(), threading.Event()

ROLES_SOURCE = '''
import pathlib, time

def hold(payload: dict) -> dict:
    while "until" in payload and not pathlib.Path(payload["until"]).exists():
        time.sleep(0.02)
    return payload

def needs_file(payload: dict) -> dict:
    return {"text": pathlib.Path(payload["path"]).read_text()}

def item(payload: dict) -> dict:
    if payload["item"] == "bad":
        raise ValueError("a bad item")
    return hold({"until": payload["item"]} if "/" in payload["item"] else {})

def refund(amount: int) -> dict:
    """Refund an amount."""
    return {"refunded": amount}

def split(payload: dict) -> dict:
    declared = "(declare-const card Int) (declare-const voucher Int)"
    return {"source": f"{declared} (assert (= (+ card voucher) 40)) (assert (= card (* 3 voucher)))"}
'''

RULEBOOK = """
decides = ["qualifies"]
facts.months = { type = "integer", ask = "How many months have you worked here?" }
facts.hours = { type = "integer", ask = "How many hours?" }
facts.manager = { type = "boolean", given = true, ask = "Are you a manager?" }
define.qualifies = "months >= 12 and hours >= 1250 or manager"
"""

WORKFLOWS = {
    "echo": """
        input = { name = "string" }
        routes = ["first -> second", "second -> complete"]
        roles.first = { call = "roles:hold" }
        roles.second = { rules = [{ outcome = "done" }] }
    """,
    "refunds": """
        routes = ["decide -> split", "split -> prove", "prove -> complete"]
        roles.split = { call = "roles:split" }
        roles.prove = { solve = { backend = "z3" } }
        [roles.decide]
        prompt = "Handle the refund."
        tools = ["roles:refund"]
        policies = [{ tool = "refund", require = "amount <= 40", message = "The order cost only 40." }]
    """,
    "letter": """
        routes = ["write -> complete"]
        roles.write = { prompt = "Write the letter." }
    """,
    "chat": """
        routes = ["reply -> complete"]
        roles.reply = { prompt = "Chat.", stream = true }
    """,
    "solve": """
        input = { source = "string" }
        routes = ["prove -> complete", "prove -> complete [when=unverified]"]
        roles.prove = { solve = { backend = "z3" } }
    """,
    "pay": """
        routes = ["pay -> complete", "pay -> complete [when=denied]"]
        roles.pay = { call = "roles:hold", approval = true }
    """,
    "gates": """
        input = { amount = "number" }
        routes = ["review -> pay", "review -> pay [when=timeout]", "pay -> complete"]
        roles.review = { rules = [{}], approval = true }
        roles.pay = { call = "roles:hold", approval = true }
        guarantees = [
          { name = "<b>Reviewed</b>", at = "pay", require = "amount <= 100 or approved('review')" },
          { at = "pay", at_most = 1 },
        ]
    """,
    "shipping": """
        labels = { order = "order" }
        routes = ["sort -> complete"]
        roles.sort.rules = [{ when = "order == '7'", outcome = "freight" }, { outcome = "parcel" }]
    """,
    "leave": """
        routes = ["decide -> complete"]
        roles.decide.rulebook = { file = "rules.toml", text = "message", facts = "employee" }
    """,
    "invoice": """
        labels = { number = "number" }
        routes = ["review -> send", "review -> complete [when=denied]", "send -> bank", "bank -> complete"]
        roles.send = { workflow = "transfer.toml" }
        roles.bank.wait = { signals = { settled = { date = "string" } }, key = "number", timeout = "3d" }
        [roles.review]
        rules = [{}]
        [roles.review.approval]
        when = "order.total > 100"
        assignee = "manager"
        form = { order = { total = "number" } }
    """,
    "delegate": """
        routes = ["hand -> complete"]
        roles.hand.workflow = "pay.toml"
    """,
    "fragile": """
        routes = ["read -> complete"]
        roles.read = { call = "roles:needs_file", retries = 0 }
    """,
    "batch": """
        routes = ["each -> complete"]
        roles.each = { call = "roles:item", for_each = "items", retries = 0 }
    """,
    "order": """
        routes = ["keep -> complete"]
        roles.keep = { call = "roles:hold" }
        [input]
        type = "object"
        required = ["note", "amount", "size", "ship"]
        properties.note = { type = "string", description = "For the packer" }
        properties.amount = "number"
        properties.size = { enum = ["small", "large"] }
        properties.gift = "boolean"
        properties.tags = { type = "array" }
        properties.ship = { type = "object", required = ["city"], properties = { city = "string" } }
    """,
    "long": "\n".join(
        [
            f"routes = {[*(f'r{n} -> r{n + 1}' for n in range(39)), 'r39 -> complete']}",
            *(f"roles.r{n}.rules = [{{ outcome = 'done' }}]" for n in range(40) if n != 30),
            "roles.r30 = { rules = [{ when = 'level > 0', outcome = 'done' }] }",
            "input = { level = 'number' }",
        ]
    ),
    "laps": """
        input = { score = "number", items = ["string"] }
        routes = '''
        start -> review
        review -> review [when=again]
        review -> each [when=low]
        review -> whole [when=low]
        each -> gather
        whole -> gather
        gather -> review
        review -> complete [when=high]
        review -> complete [when=exhausted]
        '''
        roles.each = { call = "roles:hold", for_each = "items" }
        roles.whole = { call = "roles:hold" }
        roles.gather = { aggregate = { timeout = "2 min" } }
        [roles.review]
        max_visits = 1
        rules = [
          { when = "score < 0", outcome = "again" },
          { when = "score < 5", outcome = "low" },
          { when = "score > 5", outcome = "high" },
        ]
    """,
}


def generate_model_reply(request):
    """Return the scripted model's reply to `request`, by the role's prompt.

    The refund role gets a call that violates its policy, then an allowed call, then `HOSTILE_REPLY`.
    """
    if "Write the letter." in request["messages"][0]["content"]:
        return LETTER
    if "Chat." in request["messages"][0]["content"]:
        return make_streamed_reply("Hi 👋, ", CONTINUE_STREAM, "Ada, and welcome.", FINISH_STREAM)
    if "Copy each field" in request["messages"][0]["content"]:
        return {"months": None, "hours": 400}
    turn_index = sum(message["role"] == "assistant" for message in request["messages"])
    return [
        make_tool_call_reply(("refund", {"amount": 400})),
        make_tool_call_reply(("refund", {"amount": 40})),
        HOSTILE_REPLY,
    ][turn_index]


class ApiServer(httpx2.Client):
    """An HTTP client that starts its own `synapse serve`, and sends its shared or generated token.

    Attributes:
        fleet: The fleet that owns the server's process.
        process: The server's process, whose output is in `process.log`.
        port: The port that the server selected.
        url: The server's base URL.
        token: The shared or generated token, or None if the server has only users.
    """

    def __init__(self, fleet, *arguments, **env):
        """Run `synapse serve` in `fleet` with `arguments` and `env`, and wait until it listens."""
        self.fleet = fleet
        self.process = process = fleet.start_command("serve", *arguments, "--port", "0", **env)
        wait_until(lambda: process.poll() is not None or "console is at" in process.log.read_text())
        assert process.poll() is None, process.log.read_text()
        self.port = int(re.search(r"console is at \S+:(\d+)", process.log.read_text())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        sign_in_link = re.search(r"#token=(\w+)", process.log.read_text())
        self.token = token = sign_in_link[1] if sign_in_link else env.get("SYNAPSE_API_TOKEN")
        super().__init__(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=60,
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,
        )

    def start_run(self, workflow, payload=None):
        """Start a run of the workflow named `workflow` with `payload`, and return its id."""
        response = self.post(f"/api/workflows/{workflow}/runs", json=payload or {})
        assert response.status_code == 202, response.text
        return response.json()["run_id"]

    def add_user(self, name, *groups, can=PERMISSIONS):
        """Add the user `name` with `groups` and the permissions `can`, and return their request headers."""
        return {"Authorization": f"Bearer {self.fleet.client.users.add(name, groups, can)}"}

    def wait_for_status(self, run_id, status):
        """Poll the run `run_id` until it has `status`, and return its JSON."""

        def get_run_if_reached():
            run = self.get(f"/api/runs/{run_id}").json()
            return run["status"] == status and run

        return wait_until(get_run_if_reached)


def write_workflows(fleet, *names):
    """Write the `WORKFLOWS` with these `names`, and their dependencies, for `fleet`. Return their paths."""
    fleet.write_file("rules.toml", RULEBOOK)
    fleet.write_file("transfer.toml", 'routes = ["wire -> complete"]\nroles.wire.call = "roles:hold"')
    return [fleet.create_workflow(WORKFLOWS[name], ROLES_SOURCE, name).path for name in names]


def parse_sse_events(lines):
    """Yield the events in the `lines` of an SSE stream, and assert that each follows its `id` line."""
    last_id = None
    for line in lines:
        if line.startswith("id: "):
            last_id = int(line[4:])
        elif line.startswith("data: "):
            event = json.loads(line[6:])
            assert event["id"] == last_id
            yield event
