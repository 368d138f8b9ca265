"""Tests the avatar's page in Chromium, and its server's access control."""

import re
import signal
import time
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect, sync_playwright

from lantern.avatar.client import AVATAR_ENV_VAR
from lantern.avatar.server import AvatarServer
from lantern.avatar.state import AvatarState
from lantern.notifications.speech import synthesize_speech
from lantern.speaker import compose_message, deliver_message
from tests.support.fleet import wait_until
from tests.support.lantern_commands import (
    find_step,
    install_stub_programs,
    make_threshold_flags,
    read_messages,
    read_ticks,
)
from tests.support.lantern_snapshots import FAILED_READING, GateDriver
from tests.support.programs import find_program_or_skip, requires_program
from tests.support.scripted_model import ScriptedModel, make_error_reply

expect.set_options(timeout=60_000)

# Playwright's scripts count as a user gesture, so simulate blocked autoplay explicitly.
BLOCK_AUDIO_SCRIPT = "Object.defineProperty(BaseAudioContext.prototype, 'state', { value: 'suspended' })"
# Records the audio that reaches the output device, and the distinct sizes of the mouth.
AUDIO_RECORDER_SCRIPT = """
window.audioStats = { peak: 0, seconds: 0, mouths: new Set() };
const connect = AudioNode.prototype.connect;
AudioNode.prototype.connect = function (target) {
  if (target instanceof AudioDestinationNode) {
    const analyser = new AnalyserNode(this.context, { fftSize: 32768 });
    const samples = new Float32Array(analyser.fftSize), started = this.context.currentTime;
    connect.call(this, analyser);
    setInterval(() => {
      analyser.getFloatTimeDomainData(samples);
      audioStats.peak = Math.max(audioStats.peak, ...samples);
    }, 100);
    audioStats.length = this.buffer.duration;
    this.addEventListener("ended", () => { audioStats.seconds = this.context.currentTime - started; });
  }
  return connect.call(this, target);
};
setInterval(() => {
  if (!document.body?.matches(".speaking")) return;
  audioStats.mouths.add(document.getElementById("mouth").style.cssText);
}, 20);
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        policy = "--autoplay-policy=document-user-activation-required"
        yield playwright.chromium.launch(executable_path=find_program_or_skip("chromium"), args=[policy])


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 380, "height": 640}, reduced_motion="reduce")
    page.add_init_script(AUDIO_RECORDER_SCRIPT)
    yield page
    page.close()


@pytest.fixture
def server():
    with AvatarServer(
        AvatarState("workbench", muted=False, tick_interval_seconds=15), lambda seconds: 0
    ) as server:
        yield server


def expect_mood(page, mood):
    expect(page.locator("body")).to_have_attribute("data-mood", mood)


@requires_program("espeak-ng")
def test_alert_shows_caption_and_plays_to_completion(embedded, page):
    search_path = install_stub_programs(
        embedded, chromium='echo "$1" >> windows', afplay="echo played >> plays"
    )
    with ScriptedModel(["My check <b>fails</b>.", "My check is back."], pages={"/up": {}}) as service:
        options = ["--avatar", "--json", "--every=0.7s", "--hold=0", f"--check-url={service.root}/up"]
        env = {"PATH": search_path, "DISPLAY": ":0", **service.env}
        lantern = embedded.start_command(*options, *make_threshold_flags(), program="lantern", **env)
        [window] = wait_until(lambda: embedded.read_lines("windows"))
        page.goto(re.fullmatch(r"--app=(http://127.0.0.1:\d+/)", window)[1])
        expect_mood(page, "calm")
        expect(page.locator("#readings .name")).to_have_text(
            ["Memory", "CPU", "Disk", "Load", "Uptime", "Health"]
        )
        page.click("#lantern")

        service.pages["/up"] = make_error_reply(503)
        expect_mood(page, "alert")
        expect(page.locator("#caption")).to_have_text("My check <b>fails</b>.")
        audio_stats = wait_until(
            lambda: page.evaluate("audioStats.seconds && { ...audioStats, mouths: audioStats.mouths.size }")
        )
        assert audio_stats["peak"] > 0.1
        assert audio_stats["seconds"] > audio_stats["length"] - 0.1 > 1
        assert audio_stats["mouths"] > 2

        page.click("#mute")
        expect(page.locator("#mute")).to_have_text("Muted")
        page.click("#snooze")
        expect_mood(page, "snoozed")
        service.pages["/up"] = {}
        expect(page.locator("#readings li[data-status=failed]")).to_have_count(0)
        assert len(wait_until(lambda: read_messages(lantern))) == 1
        page.click("#snooze")
        expect_mood(page, "glad")
        wait_until(lambda: len(read_messages(lantern)) == 2)
    assert [run["output"]["audio"] for run in read_ticks(lantern) if find_step(run, "speaker")] == [
        "page",
        "muted",
    ]
    assert embedded.read_lines("plays") == []
    lantern.terminate()
    expect_mood(page, "offline")
    lantern.wait(30)


@requires_program("espeak-ng")
def test_blocked_page_defers_to_system_player_and_animates_mouth(server, page, tmp_path):
    synthesize_speech("My memory is full.", tmp_path / "a.wav")
    wav = (tmp_path / "a.wav").read_bytes()
    assert server.client.play_sound("no-page", wav) is False
    page.add_init_script(BLOCK_AUDIO_SCRIPT)
    page.goto(server.url)
    expect(page.locator("#machine")).to_have_text("workbench")
    assert server.client.play_sound("blocked", wav) is False
    wait_until(lambda: page.evaluate("audioStats.mouths.size > 1"))
    assert page.evaluate("audioStats.peak") == 0


def test_page_renders_each_state_without_network_and_follows_media_preferences(server, page):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(server.url)
    expect_mood(page, "waking")
    gate = GateDriver(now=time.time(), hold=10)
    for readings, mood in [({}, "calm"), ({"cpu": FAILED_READING}, "unknown"), ({"memory": 90}, "watchful")]:
        server.state.apply_report(gate.run_tick(**readings))
        expect_mood(page, mood)
    server.state.set_hosts(["<i>web-3"])
    server.state.apply_report(GateDriver(now=gate.now, hold=0, host="<i>web-3").run_tick(silent=True))
    expect(page.locator("#caption")).to_have_text("Needs attention: <i>web-3.")
    assert all(url.startswith(server.url) for url in requested_urls)

    assert page.evaluate("document.getAnimations().length") == 0
    expect(page.locator("body")).to_have_css("background-color", "rgb(250, 245, 234)")
    page.emulate_media(color_scheme="dark", reduced_motion="no-preference")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 31)")
    assert page.evaluate("document.getAnimations().length") > 0


def wait_for_avatar_url(lantern):
    return wait_until(lambda: re.search(r"avatar is at (\S+)", lantern.log.read_text()))[1]


@requires_program("espeak-ng")
def test_page_reports_redis_outage_and_reconnects_after_restart(fleet, page):
    search_path = install_stub_programs(fleet, afplay="echo played >> plays")
    options, env = ["--avatar", "--every=1s", *make_threshold_flags()], {"PATH": search_path, "DISPLAY": ""}
    page.add_init_script(BLOCK_AUDIO_SCRIPT)
    lantern = fleet.start_command(*options, program="lantern", **env)
    page.goto(wait_for_avatar_url(lantern))
    expect_mood(page, "calm")

    fleet.server.process.send_signal(signal.SIGSTOP)
    page.click("#snooze")
    expect(page.locator("#notice")).to_have_text("I could not snooze: Redis does not answer.")
    fleet.server.kill()
    expect(page.locator("#caption")).to_have_text("I cannot keep watch, because Redis does not answer.")
    expect(page.locator("#details")).to_contain_text(str(fleet.server.port))
    wait_until(lambda: fleet.read_lines("plays"))
    page.reload()
    expect_mood(page, "blind")
    expect(page.locator("#readings .note")).to_have_text(["no reading"] * 6)
    page.click("#snooze")
    expect(page.locator("#notice")).to_have_text("I could not snooze: Redis does not answer.")
    assert "I cannot keep watch" in fleet.run_command("history", program="lantern").stdout

    page.click("#mute")
    expect(page.locator("#mute")).to_have_text("Muted")
    fleet.server.start()
    expect_mood(page, "calm")
    expect(page.locator("#notice")).to_be_hidden()
    wait_until(lambda: "I am keeping watch again." in lantern.out.read_text())
    lantern.terminate()
    lantern.wait(30)
    expect_mood(page, "offline")
    fleet.start_command(*options, program="lantern", **env)
    expect_mood(page, "calm")
    expect(page.locator("#mute")).to_have_text("Muted")
    page.get_by_role("tab", name="History").click()
    expect(page.locator("#history p")).to_contain_text(["keeping watch again", "cannot keep watch"])
    assert fleet.read_lines("plays") == ["played"]


def test_hosts_panel_lists_state_reasons_and_readings_until_host_is_forgotten(server, page):
    def publish_report(host, **readings):
        gate_report = GateDriver(now=time.time() - 15, hold=0, host=host).run_tick(**readings)
        server.state.apply_report(gate_report)
        return gate_report

    server.state.set_hosts(["db", "new", "web-1", "web-2"])
    publish_report(None)
    publish_report("db")
    publish_report("web-2", silent=True)
    alert = publish_report("web-1", checks=[("port db:5432", "refused"), ("process nginx", None)], load=3)
    server.client.show_caption("key", compose_message(alert.model_dump()), default_muted=False)
    page.goto(server.url)
    expect(page.locator("#caption")).to_contain_text("web-1: My load is at 3 per core")
    page.get_by_role("tab", name="Hosts (4)").click()
    expect(page.locator(".host summary > b")).to_have_text(["web-2", "web-1", "new", "db"])
    expect(page.locator(".host .state")).to_have_text(["Silent", "Alert", "No readings", "Healthy"])
    host = page.locator(".host", has_text="web-1")
    expect(host.get_by_text("Failing: port db:5432: refused")).to_be_visible()
    host.locator("summary").click()
    publish_report("db", memory=31)
    expect(host.locator(".value:visible")).to_contain_text(["30%", "3 per core", "1 failing"])

    server.state.set_hosts(["db"])
    publish_report("web-1", load=3)
    expect(page.locator(".host summary > b")).to_have_text(["db"])
    expect(page.locator("#caption")).to_have_text("All is well.")


def test_multi_day_snooze_shows_end_day(server, page):
    page.goto(server.url)
    server.state.set_snoozed_until(until := time.time() + 2 * 86400)
    expect(page.locator("#caption")).to_contain_text(time.strftime("until %a", time.localtime(until)))


@requires_program("espeak-ng")
def test_playback_failure_is_displayed(server, page, monkeypatch):
    monkeypatch.setenv(AVATAR_ENV_VAR, "")
    server.client.export_to_environment()
    monkeypatch.setattr("lantern.notifications.speech._PLAYER_COMMANDS", [("false",)])
    page.add_init_script(BLOCK_AUDIO_SCRIPT)
    page.goto(server.url)
    expect(page.locator("#machine")).to_have_text("workbench")
    message = compose_message(GateDriver(now=time.time(), hold=0).run_tick(memory=90).model_dump())
    assert deliver_message("unplayable", message, mute=False)["audio"] == "failed"
    expect(page.locator("#notice")).to_contain_text(re.compile("Not spoken: no audio device.*Click here"))
    page.evaluate("audioStats.mouths.clear()")
    page.wait_for_timeout(300)
    assert page.evaluate("audioStats.mouths.size") == 0


@pytest.mark.parametrize(
    ("request_line", "headers", "body", "status"),
    [
        ("GET /", {}, None, 200),
        ("GET /", {"Host": "other.example"}, None, 403),
        ("GET /events", {"Origin": "http://other.example"}, None, 403),
        ("GET /avatar.js", {"Sec-Fetch-Site": "cross-site"}, None, 403),
        ("GET /../server.py", {}, None, 404),
        ("POST /mute", {}, '{"muted": true}', 200),
        ("POST /mute", {"Origin": "http://127.0.0.1:1"}, '{"muted": true}', 403),
        ("POST /mute", {"Origin": "null"}, '{"muted": true}', 403),
        ("POST /mute", {}, "[", 400),
        ("POST /snooze", {}, '{"seconds": NaN}', 400),
        ("POST /speaker/caption/1", {}, "{}", 403),
    ],
)
def test_server_accepts_only_same_origin_and_authorized_requests(server, request_line, headers, body, status):
    connection = HTTPConnection("127.0.0.1", server.client.port)
    connection.request(*request_line.split(), body, headers)
    assert connection.getresponse().status == status
    connection.close()
