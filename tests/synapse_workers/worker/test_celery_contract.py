"""Contract tests for the private APIs of Celery, kombu and Flower that worker/celery_adapter.py uses.

After an upgrade, a failing test names the API that has changed.
"""

import ast
import inspect
import json
import pkgutil
from pathlib import Path
from unittest.mock import Mock

import kombu
import pytest
from celery import Celery
from celery.app.trace import trace_task_ret
from celery.concurrency.base import BasePool, apply_target
from celery.worker.request import Request

import synapse_workers
from synapse_workers.ledger.messages import get_message_template
from synapse_workers.worker import celery_adapter

CONSUMER = "celery.worker.consumer:Consumer"
CHANNEL = "kombu.transport.redis:Channel"
# Each function that the adapter calls, and its leading parameters.
EXPECTED_PARAMETERS = {
    "celery.concurrency.base:apply_target": "target args kwargs callback accept_callback",
    "celery.worker.state:maybe_shutdown": "",
    "celery.worker.state:task_accepted": "request",
    "celery.worker.state:task_ready": "request",
    f"{CONSUMER}.add_task_queue": "self queue",
    f"{CONSUMER}.call_soon": "self p args",
    f"{CONSUMER}.update_strategies": "self",
    "kombu:Consumer._add_tag": "self queue",
    "kombu:Consumer._receive_callback": "self message",
    "kombu.asynchronous:Hub.call_later": "self delay callback args",
    "kombu.asynchronous:Hub.call_soon": "self callback args",
    f"{CHANNEL}.basic_cancel": "self consumer_tag",
    "kombu.transport.virtual:Channel.basic_consume": "self queue no_ack callback consumer_tag",
}
# Each name that the adapter overrides or reads, and the library code that must still use it.
EXPECTED_CALL_SITES = {
    "_active_tags": "kombu:Consumer._add_tag",
    "_basic_consume": "kombu:Consumer._consume_queues",
    "_connparams": f"{CHANNEL}._get_pool",
    "_in_poll": f"{CHANNEL}._brpop_start",
    "acknowledge": "celery.worker.request:Request.on_accepted",
    "dispatcher.groups": "celery.worker.control:enable_events",
    "time_start": "celery.worker.request:Request.info",
    "amqp.TaskConsumer": "celery.worker.consumer.tasks:Tasks.start",
    "auto_declare": "kombu:Consumer.revive",
    "Panel.data": "celery.worker.pidbox:Pidbox",
    "Pool": "kombu.pools:Connections.create",
    "amqp.Connection": "celery:Celery._connection",
    "broker_uri_with_password": "flower.views:BaseHandler.get_broker",
    "can_consume": "kombu.transport.redis:MultiChannelPoller.on_poll_start",
    "client.connection": f"{CHANNEL}._brpop_read",
    "conn_or_acquire": f"{CHANNEL}._queue_bind",
    "ensure_connected": f"{CONSUMER}.connection_for_read",
    "get_transport_cls": "kombu:Connection.create_transport",
    "health_check_interval": "kombu.transport.redis:MultiChannelPoller.maybe_check_brpop_health",
    "init_callback": f"{CONSUMER}.on_ready",
    "on_message": "kombu:Consumer._receive_callback",
    "on_ready": "celery.worker.loops:asynloop",
    "on_unknown_task": f"{CONSUMER}.create_task_handler",
    "register_with_event_loop": "celery.worker.components:Pool.register_with_event_loop",
    "self.new": "kombu.connection:ConnectionPool.setup",
    "self.Consumer": "celery.app.amqp:AMQP.TaskConsumer",
}


@pytest.mark.parametrize("name", EXPECTED_PARAMETERS)
def test_library_function_accepts_adapter_arguments(name):
    expected = EXPECTED_PARAMETERS[name].split()
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(expected)] == expected


@pytest.mark.parametrize("name", EXPECTED_CALL_SITES)
def test_library_still_uses_name(name):
    assert name in inspect.getsource(pkgutil.resolve_name(EXPECTED_CALL_SITES[name]))


def test_pool_passes_request_headers_to_task():
    app, received_contexts, dispatch = Celery(set_as_current=False), [], object()

    @app.task(name="<task>", bind=True, shared=False)
    def task(self):
        received_contexts.append(self.request.dispatch)

    payload = json.loads(get_message_template())
    payload["headers"]["dispatch"] = dispatch
    channel = kombu.Connection("memory://").channel()
    pool = BasePool()
    pool.on_apply = Mock()
    Request(channel.Message(payload, channel), app=app, task=task).execute_using_pool(pool)
    _, args, kwargs = pool.on_apply.call_args.args
    assert args[2]["delivery_info"]["routing_key"] == "<queue>"
    apply_target(trace_task_ret, args, {**kwargs, "app": app}, callback=Mock())
    assert received_contexts == [dispatch]


def test_every_private_name_in_adapter_has_contract():
    nodes = list(ast.walk(ast.parse(inspect.getsource(celery_adapter))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined_names = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    defined_names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private_names = {
        node.attr for node in attributes if node.attr.startswith("_") and "__" not in node.attr
    } - defined_names
    assert private_names and private_names <= {
        name.rpartition(".")[2] for name in (*EXPECTED_PARAMETERS, *EXPECTED_CALL_SITES)
    }


def test_only_adapter_imports_celery_or_kombu_internals():
    internal_modules = (
        "celery.worker",
        "celery.concurrency",
        "celery.app.",
        "kombu.transport",
        "kombu.asynchronous",
    )
    importers = {
        path.name
        for path in Path(synapse_workers.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(internal_modules)
    }
    assert importers == {"celery_adapter.py"}
