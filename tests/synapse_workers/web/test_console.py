"""Browser tests of the console: the token form, the graph, the timeline, findings and the new-run form."""

import itertools
import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.api_server import CONTINUE_STREAM, FINISH_STREAM, HOSTILE_REPLY, LETTER
from tests.support.console_page import find_button, find_status_badge, find_step, start_and_open_run

TAKEN_CLASS = re.compile("taken")


def test_wrong_token_reveals_no_data(locked_page):
    locked_page.get_by_label("Token").fill("wrong")
    find_button(locked_page, "Unlock").click()
    expect(locked_page.get_by_text("That token is wrong.")).to_be_visible()
    assert "echo" not in locked_page.content()


def test_run_started_from_form_updates_graph_until_completion(page, tmp_path):
    find_button(page, "New run").click()
    field = page.get_by_label("Input, as a JSON object")
    assert json.loads(field.input_value()) == {"name": ""}
    field.fill('{"name": 3}')
    find_button(page, "Start run").click()
    expect(page.get_by_role("dialog")).to_contain_text('"name" must be')
    field.fill(json.dumps({"name": "Ada", "until": str(tmp_path / "go")}))
    find_button(page, "Start run").click()

    expect(find_button(page, "first, running")).to_be_visible()
    route = page.locator('[data-route="first -> second"]')
    expect(route).not_to_have_class(TAKEN_CLASS)
    find_step(page, "first").get_by_text("Input").click()
    expect(find_step(page, "first").locator("pre")).to_contain_text('"name": "Ada"')
    (tmp_path / "go").touch()
    expect(find_status_badge(page)).to_have_text("completed")
    expect(find_button(page, "second, completed")).to_be_visible()
    expect(route).to_have_class(TAKEN_CLASS)
    expect(find_step(page, "first").locator("details[open] pre")).to_be_visible()


def test_timeline_shows_rejections_and_proof_checks(page, server):
    start_and_open_run(page, server, "refunds")
    expect(find_status_badge(page)).to_have_text("completed")
    row = find_step(page, "decide").locator(".halves", has_text='"amount": 400')
    expect(row).to_contain_text("Rejected by PolicyRule")
    expect(row).to_contain_text("The order cost only 40.")
    expect(find_step(page, "decide").locator(".halves", has_text='"refunded": 40')).not_to_contain_text(
        "Rejected"
    )
    expect(find_step(page, "decide").locator("header")).to_contain_text("30 tokens in, 15 out")
    expect(find_step(page, "decide")).to_contain_text(json.dumps(HOSTILE_REPLY))
    expect(page.locator("main img")).to_have_count(0)

    proof = page.get_by_role("region", name="Proof")
    expect(proof.locator(".badge")).to_have_text("verified")
    expect(proof).to_contain_text("(assert (= card (* 3 voucher)))")
    expect(proof).to_contain_text("card = 30")
    for check in ("rechecked", "answer_matches"):
        expect(proof.get_by_role("listitem").filter(has_text=check).get_by_label("passed")).to_be_visible()


def test_long_reply_keeps_its_formatting(page, server):
    start_and_open_run(page, server, "letter")
    reply = find_step(page, "write").locator(".proposal .prose")
    assert reply.inner_text().startswith(LETTER[:100])
    find_button(find_step(page, "write"), "Show all").click()
    assert reply.inner_text() == LETTER


def test_streamed_reply_survives_reload_and_is_replaced_by_final_reply(page, server):
    start_and_open_run(page, server, "chat")
    expect(page.locator(".writing")).to_have_text("Hi 👋,")
    CONTINUE_STREAM.set()
    expect(page.locator(".writing")).to_have_text("Hi 👋, Ada, and welcome.")
    page.reload()
    expect(page.locator(".writing")).to_have_text("Hi 👋, Ada, and welcome.")
    FINISH_STREAM.set()
    expect(find_status_badge(page)).to_have_text("completed")
    expect(find_step(page, "reply").locator(".proposal")).to_have_text([re.compile("finish as done.*Ada")])


def test_proof_shows_unverified_answer_and_exact_large_integer(page, server):
    proof = page.get_by_role("region", name="Proof")
    start_and_open_run(
        page, server, "solve", {"source": "(declare-const x Int) (assert (> x 1)) (assert (< x 0))"}
    )
    expect(proof.locator(".badge")).to_have_text("unverified")
    expect(proof).to_contain_text("unsat")
    expect(proof).to_contain_text("second search:There is no solution.")
    start_and_open_run(
        page, server, "solve", {"source": f"(declare-const x Int) (assert (= x (+ {2**70} 1)))"}
    )
    expect(proof.locator("pre").last).to_have_text(f"x = {2**70 + 1}")


def test_verified_program_with_many_solutions_shows_no_failed_check(page, server):
    start_and_open_run(page, server, "solve", {"source": "(declare-const x Int) (assert (> x 1))"})
    proof = page.get_by_role("region", name="Proof")
    expect(proof.locator(".badge")).to_have_text("verified")
    expect(proof.get_by_role("listitem").filter(has_text="determined").get_by_label("open")).to_be_visible()
    expect(proof.get_by_label("failed")).to_have_count(0)


def test_rulebook_step_highlights_quotes_and_missing_facts(page, server):
    quote = "I have worked 400 hours in <b>my</b> time here."
    payload = {"message": f"Hello 👋👋. {quote} Thanks.", "employee": {"manager": False}}
    start_and_open_run(page, server, "leave", payload)
    rulebook_section = page.get_by_role("region", name="Rulebook")
    expect(rulebook_section.locator("mark")).to_have_text([quote])
    expect(rulebook_section.locator("blockquote .badge")).to_have_text(["hours = 400"])
    expect(rulebook_section).to_contain_text("hours = 400 copied from the text")
    expect(rulebook_section.locator("dl")).to_have_text("qualifiesfalse")
    expect(page.locator("main .setback")).to_have_count(0)
    start_and_open_run(page, server, "leave", payload | {"employee": {}})
    expect(rulebook_section).to_contain_text("Are you a manager?")
    expect(page.locator("#heading .setback")).to_have_text("needs facts")


def test_payload_is_never_rendered_as_markup(page, server):
    forged_proof = {"status": "sat", "verified": True, "checks": {}}
    start_and_open_run(
        page,
        server,
        "pay",
        {"note": "<script>alert(1)</script><b>x</b> \u202egnp.exe", "proof": forged_proof},
    )
    find_button(page, "Approve").click()
    expect(find_status_badge(page)).to_have_text("completed")
    find_step(page, "pay").get_by_text("Output").click()
    expect(find_step(page, "pay").locator("pre")).to_contain_text(
        "<script>alert(1)</script><b>x</b> \\u202egnp"
    )
    expect(page.locator("main :is(script, pre *, .proof)")).to_have_count(0)


@pytest.mark.parametrize(
    ("label", "final_status", "outcome"),
    [("Approve", "completed", "done"), ("Deny", "completed", "denied"), ("Cancel run", "cancelled", None)],
)
def test_waiting_run_can_be_filtered_and_decided(page, server, label, final_status, outcome):
    run_id = server.start_run("pay", {"amount": 12})
    page.get_by_label("Workflow").select_option("pay")
    find_button(page, "waiting").click()
    run_link = page.get_by_role("link", name=run_id[:8])
    run_link.click()
    expect(page.locator("#calls dd")).to_have_text("12")
    find_button(page, label).click()
    if final_status == "cancelled":
        find_button(page, "Yes, cancel it").click()
    expect(find_status_badge(page)).to_have_text(final_status)
    expect(run_link).to_have_count(0)
    assert server.wait_for_status(run_id, final_status)["steps"][0]["outcome"] == outcome


def test_failed_run_can_be_retried(page, server, tmp_path):
    start_and_open_run(page, server, "fragile", {"path": str(tmp_path / "late")})
    expect(page.locator("#calls")).to_contain_text("FileNotFoundError")
    find_step(page, "read").get_by_text("Traceback").click()
    expect(find_step(page, "read").locator("pre")).to_contain_text(
        re.compile(r'roles.py", line \d+, in needs_file')
    )
    (tmp_path / "late").write_text("here")
    find_button(page, "Retry").click()
    expect(find_status_badge(page)).to_have_text("completed")
    expect(find_step(page, "read")).to_contain_text("Retried on request.")


def test_finding_marks_role_and_its_example_can_be_run(page):
    page.goto("/#laps")
    expect(find_button(page, "review, has errors")).to_be_visible()
    page.get_by_role("listitem").filter(has_text="rule_gap").get_by_text("Try this input").click()
    find_button(page, "Start run").click()
    expect(find_status_badge(page)).to_have_text("failed")
    expect(find_step(page, "review")).to_contain_text('"score": 5')


def test_guarantees_show_assumptions_and_runnable_counterexample(page):
    page.goto("/#gates")
    rows = page.get_by_role("list", name="Guarantees").locator("> li")
    expect(rows.locator(".badge")).to_have_text(["broken", "proved"])
    broken, proved = rows.all()
    expect(page.locator("#findings").get_by_text("<b>Reviewed</b>")).to_have_count(1)
    expect(broken.get_by_role("listitem")).to_contain_text(["nobody answers → timeout", "pay"])
    proved.get_by_text("assumption").click()
    expect(proved).to_contain_text("idempotency_key()")
    find_button(broken, "Try this input").click()
    find_button(page, "Start run").click()
    expect(find_status_badge(page)).to_have_text("waiting")
    expect(page.locator("#findings")).to_have_text(re.compile("workflow as a whole: 1 guarantee broken"))


def test_windows_items_and_repeat_visits_show_their_own_input(page, server):
    start_and_open_run(page, server, "laps", {"score": 1, "items": ["plum", "pear"]})
    expect(find_status_badge(page)).to_have_text("completed")
    expect(find_step(page, "review").first).to_contain_text("Rule 2 chose low, because score < 5")
    expect(find_step(page, "review").last.locator("summary").first).to_contain_text('"whole": {')
    expect(find_step(page, "gather").locator("summary").first).to_contain_text('"each": {')
    find_step(page, "each").get_by_text("2 completed").click()
    expect(page.locator(".item summary").nth(2)).to_contain_text('"item": "pear"')
    expect(page.locator('[data-route="gather -> review"]')).to_have_class(TAKEN_CLASS)
    expect(page.locator('[data-route="review -> review"]')).not_to_have_class(TAKEN_CLASS)


@pytest.mark.parametrize(("workflow", "role_count"), [("lantern", 10), ("laps", 4)])
def test_graph_boxes_and_labels_do_not_overlap(page, workflow, role_count):
    page.goto(f"/#{workflow}")
    expect(page.locator("#graph .role")).to_have_count(role_count)
    boxes = page.evaluate("[...document.querySelectorAll('#graph rect')].map(r => r.getBoundingClientRect())")
    for first_box, second_box in itertools.combinations(boxes, 2):
        is_horizontally_separate = (
            first_box["right"] <= second_box["left"] or second_box["right"] <= first_box["left"]
        )
        assert (
            is_horizontally_separate
            or first_box["bottom"] <= second_box["top"]
            or second_box["bottom"] <= first_box["top"]
        )


def test_openapi_page_sends_token_and_does_not_follow_stream(page, server):
    run_id = server.start_run("pay")
    server.wait_for_status(run_id, "waiting")
    page.goto("/docs")
    operation = page.locator(".opblock", has_text="/events")
    operation.locator(".opblock-summary-control").click()
    expect(operation).to_contain_text("run_completed")
    find_button(operation, "Try it out").click()
    operation.get_by_placeholder("run_id").fill(run_id)
    find_button(operation, "Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text('"type": "asked"')
    expect(operation.locator(".curl")).to_contain_text("Authorization: Bearer")
    server.post(f"/api/runs/{run_id}/cancel")


@pytest.mark.parametrize(
    ("workflow", "payload", "role", "outcome"),
    [
        ("solve", {"source": "(assert false)"}, "prove", "unverified"),
        ("pay", {"order": 1042}, "pay", "denied"),
    ],
)
def test_unsuccessful_completed_run_is_not_styled_as_success(page, server, workflow, payload, role, outcome):
    run_id = start_and_open_run(page, server, workflow, payload)
    if outcome == "denied":
        find_button(page, "Deny").click()
    expect(page.locator("#heading .setback")).to_have_text(outcome)
    row = page.get_by_role("link", name=run_id[:8])
    expect(row.locator(".badge")).to_have_text(outcome)
    expect(row).to_contain_text(f"{next(iter(payload))}: {json.dumps(*payload.values())}")
    expect(page.locator("#calls")).to_contain_text(f"{role} ended with “{outcome}”")
    expect(page.get_by_role("button", name=f"{role}, {outcome}")).to_be_visible()
    expect(page.locator(f'[data-route="{role} -> complete"]')).to_have_class(re.compile("setback"))
    expect(page.locator("main .completed")).to_have_text(["start"])
    expect(page.locator("main")).not_to_contain_text(re.compile("✓|proved"))


def test_failed_item_is_named_in_header_and_graph(page, server):
    start_and_open_run(page, server, "batch", {"items": ["good", "good", "bad"]})
    expect(page.locator("#calls")).to_contain_text("Item 2 of each failed")
    expect(page.get_by_role("button", name="each, item 2 failed")).to_have_class(re.compile("failed"))
    expect(find_step(page, "each").locator("header .badge").first).to_have_text("failed")


def test_rerendering_preserves_focus_expansion_and_pending_click(page, server, tmp_path):
    release_files = [tmp_path / name for name in "abc"]
    run_id = start_and_open_run(
        page, server, "batch", {"items": ["good"] * 30 + list(map(str, release_files))}
    )
    find_step(page, "each").get_by_text("30 completed").click()
    find_button(page, "More items").click()
    expect(page.locator(".item")).to_have_count(33)
    focused = page.locator(".item summary").first
    focused.focus()
    release_files[0].touch()
    expect(find_step(page, "each")).to_contain_text("31 completed")
    expect(focused).to_be_focused()
    expect(page.locator(".item")).to_have_count(33)

    find_button(page, "Cancel run").hover()
    page.mouse.down()
    release_files[1].touch()
    expect(find_step(page, "each")).to_contain_text("32 completed")
    page.mouse.up()
    find_button(page, "Keep it").click()
    release_files[2].touch()
    server.wait_for_status(run_id, "completed")


def test_large_graph_scrolls_to_finding_or_failure_and_zooms(page, server):
    page.goto("/#long")
    expect(find_button(page, "r30, has errors")).to_be_in_viewport(ratio=1)
    first = page.locator('.role[data-name="r0"]')
    expect(first).not_to_be_in_viewport()
    start_and_open_run(page, server, "long", {"level": 0})
    failed = find_button(page, "r30, failed, has errors")
    expect(failed).to_be_in_viewport(ratio=1)
    width = failed.bounding_box()["width"]
    find_button(page, "Zoom in").click()
    assert failed.bounding_box()["width"] == pytest.approx(width * 1.25, rel=0.02)
    expect(failed).to_be_in_viewport(ratio=1)
    find_button(page, "Fit").click()
    for role in (first, page.locator('.role[data-name="r39"]')):
        expect(role).to_be_in_viewport(ratio=0.99)


def test_filter_survives_reload_and_invalid_route_shows_error(page, server):
    run_id = start_and_open_run(page, server, "echo", {"name": "a"})
    find_button(page, "completed").click()
    page.reload()
    expect(find_button(page, "completed")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#heading")).to_contain_text(run_id)
    for fragment, expected_text in [("ecko", "No workflow “ecko”"), ("echo/" + "0" * 20, "There is no run")]:
        page.goto(f"/#{fragment}")
        expect(page.locator("#problem")).to_contain_text(expected_text)
        expect(page.locator("#map")).to_be_hidden()
    page.goto(f"/#pay/{run_id}")
    expect(page.get_by_label("Workflow")).to_have_value("echo")
    expect(page.locator("#problem")).to_be_hidden()


def test_action_error_clears_when_run_progresses(page, server):
    run_id = start_and_open_run(page, server, "pay")
    page.route("**/approve*", lambda route: route.abort(), times=1)
    find_button(page, "Approve").click()
    expect(page.locator("main")).to_contain_text("The server does not answer.")
    server.post(f"/api/runs/{run_id}/approve")
    expect(page.locator("main")).not_to_contain_text("The server does not answer.")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_badges_meet_wcag_contrast_ratio(page, scheme):
    page.emulate_media(color_scheme=scheme)
    tones = ["completed", "failed", "waiting", "running", "cancelled", "setback", "error", "warning"]
    tones += ["copied", "judged", "given"]
    pixel_pairs = page.evaluate(
        """tones => tones.map((tone) => {
          const badge = Object.assign(document.createElement("span"), { className: `badge ${tone}` });
          const style = getComputedStyle(document.body.appendChild(badge));
          return [style.color, style.backgroundColor].map((fillStyle) => {
            const canvas = Object.assign(document.createElement("canvas").getContext("2d"), { fillStyle });
            canvas.fillRect(0, 0, 1, 1);
            return [...canvas.getImageData(0, 0, 1, 1).data];
          });
        })""",
        tones,
    )

    def compute_luminance(pixel):
        assert pixel[3] == 255
        red, green, blue = (((value / 255 + 0.055) / 1.055) ** 2.4 for value in pixel[:3])
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    for tone, pixels in zip(tones, pixel_pairs, strict=True):
        darker, lighter = sorted(map(compute_luminance, pixels))
        assert lighter / darker >= 4.5, tone


def test_form_is_generated_from_schema_and_keeps_draft(page, server):
    page.goto("/#order")
    find_button(page, "New run").click()
    fields = page.get_by_role("group", name="Fields")
    expect(fields).to_contain_text("For the packer")
    fields.get_by_label("note").fill('Say "hi"\nZoë')
    fields.get_by_label("amount").fill("12,5")
    fields.get_by_label("size").select_option("large")
    fields.get_by_label("tags").fill('["a"]')
    fields.get_by_label("city").fill("Oslo")
    find_button(page, "Start run").click()
    expect(page.locator("#start-problem")).to_contain_text('"amount" must be')
    fields.get_by_label("amount").fill(str(2**70 + 1))
    expect(page.locator("#start-problem")).to_be_hidden()
    page.reload()
    find_button(page, "New run").click()
    expect(fields.get_by_label("city")).to_have_value("Oslo")
    find_button(page, "Start run").click()
    expect(find_status_badge(page)).to_have_text("completed")
    [run] = server.get("/api/runs?workflow=order").json()["runs"]
    typed_values = {"note": 'Say "hi"\nZoë', "amount": 2**70 + 1, "size": "large", "tags": ["a"]}
    assert run["input"] == typed_values | {"ship": {"city": "Oslo"}}


def test_resubmitting_after_lost_response_starts_no_second_run(page, server):
    def submit_form(name, *, drop_response=False):
        if drop_response:
            page.route("**/echo/runs", lambda route: (route.fetch(), route.abort()), times=1)
        page.get_by_role("group", name="Fields").get_by_label("name").fill(name)
        find_button(page, "Start run").click()

    find_button(page, "New run").click()
    submit_form("once", drop_response=True)
    expect(page.locator("#start-problem")).to_contain_text("may have started")
    page.reload()
    find_button(page, "New run").click()
    submit_form("once")
    expect(find_status_badge(page)).to_have_text("completed")
    find_button(page, "New run").click()
    submit_form("twice", drop_response=True)
    expect(page.locator("#start-problem")).to_contain_text("may have started")
    submit_form("changed")
    expect(page.locator("#start-problem")).to_contain_text("Your earlier press did start")
    names = [run["input"]["name"] for run in server.get("/api/runs?workflow=echo").json()["runs"]]
    assert [name for name in names if name in ("once", "twice", "changed")] == ["twice", "once"]
