"""The names of Celery tasks and queues, and the template of the message that the Lua scripts push.

Scripts push messages directly to Celery's Redis lists, so that a state change and its messages are atomic.
"""

import functools
import json
from urllib.parse import quote

from celery import Celery

from synapse_workers.workflow.definition import Workflow

# The pool for work that belongs to no role: schedule ticks, and failures that the sweeper has detected.
CONTROL_POOL = "control"
# The pseudo-role whose task starts a workflow's scheduled runs.
TICK_ROLE = "_tick"


def get_role_queue(workflow: Workflow, role: str, host: str | None = None) -> str:
    """Return "WORKFLOW.ROLE", which also names the role's task, or "WORKFLOW.ROLE@HOST" with a `host`."""
    return f"{workflow.name}.{role}" + (f"@{quote(host, safe='')}" if host else "")


def get_tick_queue(workflow: Workflow, project_scope: str) -> str:
    """Return the queue of the schedule of `workflow`, which only the workers of `project_scope` consume."""
    return get_role_queue(workflow, TICK_ROLE, project_scope.removesuffix("/"))


def get_pool_queue(workflow: str, pool: str) -> str:
    """Return the queue for steps of `workflow` that have moved from their role's pool to `pool`."""
    return f"{workflow}._{pool}"


def build_message(task: str, queue: str, message_id: str) -> str:
    """Return the JSON message that the Lua scripts would push for `task`, `queue` and `message_id`."""
    return (
        get_message_template().replace("<task>", task).replace("<queue>", queue).replace("<id>", message_id)
    )


@functools.cache
def get_message_template() -> str:
    """Return a JSON message in Celery's protocol 2, with the placeholders <task>, <queue> and <id>."""
    message = Celery(set_as_current=False).amqp.as_task_v2(
        "<id>", "<task>", origin="synapse", ignore_result=True
    )
    return json.dumps(
        {
            "headers": {name: value for name, value in message.headers.items() if value is not None},
            "body": json.dumps(message.body),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "properties": {
                **message.properties,
                "delivery_tag": "<id>",
                "delivery_info": {"exchange": "", "routing_key": "<queue>"},
            },
        }
    )
