"""User accounts, their tokens, and the permissions that each route requires."""

import json

import pytest

from neuron_core import UsageError
from synapse_workers.ledger.users import PERMISSIONS
from tests.support.api_server import ApiServer, write_workflows


def test_user_lifecycle_never_stores_plain_token(server):
    fleet = server.fleet
    add_result = fleet.run_command(
        "users", "add", "Zoë Ng", "--group", "finance", "--group=hr", "--can", "approve, read"
    )
    token = add_result.stdout.strip()
    headers = {"Authorization": f"Bearer {token}"}
    zoe = {"name": "Zoë Ng", "groups": ["finance", "hr"], "can": ["read", "approve"]}
    assert server.get("/api/me", headers=headers).json() == {"user": zoe, "can": zoe["can"]}
    assert json.dumps(zoe) in fleet.run_command("users", "list", "--json").stdout.splitlines()
    assert token[-20:] not in str(fleet.server.client.hgetall("synapse:users"))
    wrong_token = token[:-1] + ("0" if token[-1] != "0" else "1")
    for invalid_token in (wrong_token, "syn_ff_00", "syn_f_00", "syn_"):
        assert server.get("/api/me", headers={"Authorization": f"Bearer {invalid_token}"}).status_code == 401
    with pytest.raises(UsageError, match="already a user"):
        fleet.client.users.add("Zoë Ng")
    assert server.get("/api/runs", headers=headers).status_code == 200
    assert fleet.run_command("users", "remove", "Zoë Ng").returncode == 0
    assert server.get("/api/runs", headers=headers).status_code == 401
    with pytest.raises(UsageError, match="no user"):
        fleet.client.users.remove("Zoë Ng")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"name": ""}, "cannot name"),
        ({"name": "a\nb"}, "cannot name"),
        ({"name": "a", "groups": [" hr"]}, "cannot name"),
        ({"name": "a", "can": ["admin"]}, "Choose from: read"),
        ({"name": "a", "can": []}, "Choose from: read"),
    ],
)
def test_invalid_user_is_rejected(server, arguments, expected_text):
    with pytest.raises(UsageError, match=expected_text):
        server.fleet.client.users.add(**arguments)


def test_each_operation_requires_permissions_listed_in_openapi(server):
    headers_without = {can: server.add_user(f"no-{can}", can=set(PERMISSIONS) - {can}) for can in PERMISSIONS}
    paths = server.get("/openapi.json").json()["paths"]
    del paths["/healthz"], paths["/api/me"]
    routes_by_permissions = {}
    for path, methods in paths.items():
        url = path.format(run_id="0" * 20, name="absent", signal="any", role="any") + "?workflow=absent"
        for method, operation in methods.items():
            required_permissions = [
                permission
                for permission, headers in headers_without.items()
                if server.request(method, url, headers=headers).status_code == 403
            ]
            assert [{"token": required_permissions}] == operation["security"], path
            routes_by_permissions.setdefault(" ".join(required_permissions), set()).add(
                path.split("/", 3)[3] if method != "get" else "GET"
            )
    assert routes_by_permissions == {
        "read": {"GET"},
        "start": {"{name}/runs", "{name}/signals/{signal}"},
        "approve": {"{run_id}/approve", "{run_id}/deny"},
        "operate": {
            "{run_id}/cancel",
            "{run_id}/retry",
            "{name}/signals/{signal}/discard",
            "{name}/pause",
            "{name}/resume",
            "{name}/memory/{role}",
        },
        "read operate": {"cancel", "retry"},
    }


def test_response_omits_payload_without_read_permission(server):
    key_header = {"Idempotency-Key": "guessable"}
    server.post("/api/workflows/echo/runs", json={"name": "private"}, headers=key_header)
    response = server.post(
        "/api/workflows/echo/runs",
        json={"name": ""},
        headers=key_header | server.add_user("kiosk", can=["start"]),
    )
    assert response.status_code == 202
    assert "private" not in response.text


def test_generated_token_is_required_with_and_without_users(fleet):
    server = ApiServer(fleet, *write_workflows(fleet, "echo"))
    assert server.get("/api/me").json() == {"user": None, "can": list(PERMISSIONS)}
    assert server.get("/api/me", headers={"Authorization": ""}).status_code == 401
    dana = server.add_user("dana")
    assert [server.get("/api/runs", headers=headers).status_code for headers in ({}, dana)] == [200, 200]
    fleet.client.users.remove("dana")
    assert [server.get("/api/runs", headers=headers).status_code for headers in ({}, dana)] == [200, 401]


def test_no_token_is_generated_if_a_user_exists(fleet):
    fleet.client.users.add("dana")
    server = ApiServer(fleet, *write_workflows(fleet, "echo"))
    fleet.client.users.remove("dana")
    assert (server.token, server.get("/api/me").status_code) == (None, 401)
