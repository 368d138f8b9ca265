"""The server's token, Host and Origin checks."""

import re

import httpx2
import pytest

from tests.support.api_server import TOKEN, ApiServer, write_workflows


def test_every_operation_except_health_check_requires_token(server):
    run_id = server.start_run("pay")
    server.wait_for_status(run_id, "waiting")
    with httpx2.Client(base_url=server.url, trust_env=False) as anonymous_client:
        paths = anonymous_client.get("/openapi.json").json()["paths"]
        assert paths.pop("/healthz") and "/metrics" in paths
        for path, methods in paths.items():
            url = path.format(run_id=run_id, name="pay", signal="any", role="any")
            for authorization in (None, "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xe9"):
                headers = {"Authorization": authorization} if authorization else {}
                statuses = {
                    anonymous_client.request(method, url, headers=headers).status_code for method in methods
                }
                assert statuses == {401}, url
        assert anonymous_client.get("/healthz").status_code == 200
        assert "fragile" not in "".join(
            anonymous_client.get(page).text for page in ("/", "/docs", "/openapi.json")
        )
    assert server.get(f"/api/runs/{run_id}").json()["status"] == "waiting"
    assert TOKEN not in server.process.log.read_text()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example:8000"},
        {"Host": "evil.example@localhost"},
        {"Host": "192.0.2.1"},
        {"Origin": "http://evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"},
    ],
)
def test_foreign_host_or_origin_is_rejected_despite_token(server, headers):
    assert server.get("/api/runs", headers=headers).status_code == 403
    assert server.post("/api/workflows/pay/runs", headers=headers).status_code == 403


@pytest.mark.parametrize("host", ["localhost:9000", "LOCALHOST", "[::1]:8000", "synapse.example"])
def test_allowed_host_names_are_accepted(server, host):
    assert server.get("/api/runs", headers={"Host": host, "Origin": f"https://{host}"}).status_code == 200


def test_cross_site_link_opens_console_but_framing_is_forbidden(server):
    response = server.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"})
    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
def test_non_loopback_address_requires_token(embedded, host):
    result = embedded.run_command(
        "serve", *write_workflows(embedded, "echo"), "--host", host, SYNAPSE_API_TOKEN=" "
    )
    assert result.returncode == 2
    assert re.fullmatch(r"error: .*Set SYNAPSE_API_TOKEN.*\n", result.stderr)


def test_exposed_server_accepts_any_ip_but_no_foreign_name(fleet):
    server = ApiServer(fleet, *write_workflows(fleet, "echo"), "--host", "0.0.0.0", SYNAPSE_API_TOKEN=TOKEN)
    assert server.get("/api/runs", headers={"Host": "192.0.2.1:8000"}).status_code == 200
    response = server.get("/api/runs", headers={"Host": "evil.example"})
    assert response.status_code == 403
    assert "--allow-host" in response.json()["detail"]
