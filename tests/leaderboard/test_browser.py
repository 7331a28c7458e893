"""The pages in a real Chromium."""

import itertools
import re
import shutil

import pytest
from command import maxagent
from playwright.sync_api import expect, sync_playwright
from stores import add, failed, served, start_run, timed

import maxagent as api
from maxagent.kernels.workload import Workload
from maxagent.migration.output import report_text
from maxagent.migration.output.result import MigrationResult, ModuleStatus, Repair
from maxagent.migration.verify.precision import Precision
from maxagent.migration.verify.training import TrainingStatus
from maxagent.runs import Store

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=20_000)

MARKUP = '</td></pre></script></title>"\'><img src=x onerror="window.ran=1"><script>window.ran=1</script>{{7*7}}'
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}
FILLER = "".join(f"line_{number} = {number}\n" for number in range(20))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=CHROMIUM, args=[only_loopback])


@pytest.fixture(scope="module")
def served_link(tmp_path_factory):
    """The server opens its store for each request, so a link can lead it to each test's own."""
    link = tmp_path_factory.mktemp("served") / "runs"
    with Store(link.with_name("empty")) as empty:
        link.symlink_to(empty.folder)
    return link


@pytest.fixture(scope="module")
def server(served_link):
    with served(served_link) as running:
        yield running


@pytest.fixture(scope="module")
def tab(browser, server):
    opened = browser.new_page(base_url=server.url)
    opened.goto(server.link)
    return opened


@pytest.fixture
def page(tab):
    problems, hosts = [], set()
    listeners = {
        "pageerror": lambda error: problems.append(str(error)),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": lambda request: hosts.add(request.url.split("/")[2].partition(":")[0]),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size(DESKTOP)
    yield tab
    tab.goto("about:blank")  # Or it would go on asking for pages that the next store lacks.
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [problem for problem in problems if not re.search("ERR_CONNECTION|status of 403", problem)] == []
    assert hosts <= {"127.0.0.1", ""}


@pytest.fixture
def store(tmp_path, served_link):
    with Store(tmp_path / "runs") as opened:
        (tmp_path / "link").symlink_to(opened.folder)
        (tmp_path / "link").replace(served_link)
        yield opened


@pytest.fixture
def family(store):
    run = start_run(store)
    seed = add(store, run, f"BLOCK = 8\n{FILLER}", timed(4.0), operator="seed")
    middle = add(store, run, f"BLOCK = 16\n{FILLER}", timed(3.0), seed, "BLOCK 8 → 16")
    best = add(store, run, f"BLOCK = 32\n{FILLER}", timed(1.0), middle, "BLOCK 16 → 32")
    for size in (64, 128):
        add(
            store,
            run,
            f"BLOCK = {size}\n",
            failed(f"it needs {size} MiB of VMEM", rule="vmem"),
            best,
            f"BLOCK 32 → {size}",
        )
    return store, run, seed, middle, best


def add_migration(store, out, modules, files, settings=None, **facts):
    result = MigrationResult(out, "nnx_support", modules, **facts)
    run = store.add_migration_run("src", settings or {})
    store.set_result(run, result.to_json())
    store.add_migrated_files(run, files)
    return run, result


def add_call(store, run, model, reply, cost):
    call = {"purpose": "", "is_finished": True, "flaw": None, "prompt": ""}
    store.calls.add(run, **call, model=model, input_tokens=1200, output_tokens=340, reply=reply, cost=cost)


def ids_in_table(page):
    return page.locator("#standings tbody tr:visible td:first-child .id")


def test_from_the_run_list_to_an_approved_diff(page, family):
    store, _, seed, middle, best = family
    page.goto("/")
    page.locator("#runs").get_by_role("link", name="my task.py").click()
    expect(page.locator(".causes li")).to_have_count(1)
    expect(page.locator(".tree li .id")).to_have_text([seed.id, middle.id, best.id])
    expect(page.locator(".chart")).to_have_count(2)
    page.locator("section.winner").get_by_role("link", name=best.id).click()
    expect(page.locator(".code.removed")).to_have_text("BLOCK = 16")
    expect(page.locator(".code.added .change")).to_have_text("32")
    expect(page.get_by_text("line_19").first).to_be_hidden()
    page.get_by_role("link", name="Seed", exact=True).click()
    expect(page.locator(".code.removed")).to_have_text("BLOCK = 8")
    page.get_by_label("Compare with").fill(middle.id[:7])
    page.keyboard.press("Enter")
    expect(page.locator(".code.removed")).to_have_text("BLOCK = 16")
    page.get_by_label("Comment").fill("Ship it.\nReally.")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("h1")).to_contain_text("approved")
    reviews = api.review(best.id, runs=store.folder)
    assert (reviews.decision, reviews.reviews[0].comment) == ("approved", "Ship it.\nReally.")


def test_a_run_updates_live_and_keeps_its_filter(page, family):
    store, run, _, middle, best = family
    with store.claimed(run):
        page.goto(f"/runs/{run.id}")
        expect(page.locator("h1")).to_contain_text("running")
        page.get_by_label("Filter").fill("block 16")
        expect(ids_in_table(page)).to_have_text([best.id])
        better = add(store, run, "BLOCK = 24\n", timed(0.8), middle, "BLOCK 16 → 24")
        expect(page.locator("section.winner")).to_contain_text(better.id)
        expect(ids_in_table(page)).to_have_text([better.id, best.id])
        expect(page.get_by_label("Filter")).to_be_focused()
    expect(page.locator("h1")).to_contain_text("stopped")
    api.review(better.id, "rejected", runs=store.folder)
    expect(page.locator("section.winner")).to_contain_text(best.id)
    page.get_by_role("link", name="No.", exact=True).click()
    expect(ids_in_table(page)).to_have_text([best.id, better.id])


def test_a_report_works_alone(page, family, tmp_path):
    _, _, seed, middle, best = family
    assert maxagent("leaderboard", "--html", "a report.html", cwd=tmp_path).returncode == 0
    page.goto((tmp_path / "a report.html").as_uri())
    page.get_by_label("Which candidates").select_option("correct")
    expect(ids_in_table(page)).to_have_text([best.id, middle.id, seed.id])
    page.get_by_role("link", name="No.", exact=True).click()
    expect(ids_in_table(page)).to_have_text([seed.id, middle.id, best.id])
    page.locator("section.winner").get_by_role("link", name=best.id).click()
    expect(page.locator(".code.removed:visible")).to_have_text(["BLOCK = 16", "BLOCK = 8"])
    expect(page.locator("section.winner")).to_be_hidden()


def test_lowered_estimates_are_marked_and_ranked_apart(page, family):
    store, run, seed, middle, best = family
    lowered = add(store, run, "BLOCK = 4\n", timed(0.6, basis="lowered"), best, "BLOCK 32 → 4")
    page.goto(f"/runs/{run.id}?show=correct&sort=time")
    expect(ids_in_table(page)).to_have_text([best.id, middle.id, seed.id, lowered.id])
    expect(page.locator("#standings .time + .tag")).to_have_text(
        [*["estimated, compiled"] * 3, "estimated, lowered only"]
    )
    expect(page.locator("path.best")).to_have_class(["best compiled", "best lowered"])
    for candidate in (seed, middle, best):
        api.review(candidate.id, "rejected", runs=store.folder)
    expect(page.locator("section.winner")).to_contain_text(lowered.id)
    expect(page.locator(".figures div", has_text="Against its seed").locator("dd")).to_have_text("–")
    page.locator("section.winner").get_by_role("link", name=lowered.id).click()
    expect(page.get_by_text("The chip's own compiler has not seen it")).to_be_visible()


def test_a_migration_marks_what_never_ran_and_what_a_model_wrote(page, store):
    original = "class Net:\n    def forward(self, x):\n        if x is None:\n            return 0\n        return x\n"
    module = {"file": "a b.py", "name": "Net", "status": "verified", "reason": "matches", "error": 2e-7}
    repair = {"file": "a b.py", "function": "Net.__call__", "model": "m"}
    run = store.add_migration_run("src", {})
    store.set_result(run, {"modules": [module], "unrun_lines": {"a b.py": [4]}, "repairs": [repair]})
    store.add_migrated_files(run, {"a b.py": (original, original.replace("forward", "__call__")), "a a.py": ("a", "b")})
    page.goto("/")
    page.get_by_role("link", name="src").click()
    expect(page.locator("#modules tbody tr")).to_contain_text("2e-07")
    page.locator("#modules").get_by_role("link", name="a b.py").click()
    expect(page.locator(".code.unrun")).to_have_text(["return 0"])
    expect(page.locator(".n.by-model")).to_have_text(["2", "3", "4", "5"])


def test_markup_stays_text_on_every_page(page, store, tmp_path):
    run = start_run(store, MARKUP, Workload(MARKUP, "", {MARKUP: 1}))
    facts = {"notes": [MARKUP], "diagnosis": {"advice": MARKUP}}
    good = add(store, run, f"A = '{MARKUP}'\x1b[2J\u202e\n", timed(1.0, **facts), note=MARKUP, operator="edit by m")
    bad = add(store, run, MARKUP, failed(MARKUP), good, MARKUP, MARKUP)
    call = {"purpose": "", "model": MARKUP, "is_finished": True, "flaw": None, "cost": 0.5, "prompt": ""}
    store.calls.add(run, **call, input_tokens=7, output_tokens=9, reply=f"{MARKUP}\nMy reasons.")
    api.review(good.id, comment=MARKUP, runs=store.folder)
    module = {"file": MARKUP, "name": MARKUP, "status": "verified", "reason": MARKUP, "error": None}
    moved = store.add_migration_run(MARKUP, {})
    store.set_result(moved, {"modules": [module], "notes": [MARKUP]})
    store.add_migrated_files(moved, {MARKUP: (MARKUP, f"# {MARKUP}")})
    for stored in (run, moved):
        (tmp_path / f"{stored.id}.html").write_text(api.html_report(stored.id, runs=store.folder), encoding="utf-8")
    paths = (
        "",
        f"runs/{run.id}?search={MARKUP}",
        f"runs/{moved.id}",
        f"candidates/{bad.id}",
        f"candidates/{good.id}",
    )
    for address in (*(file.as_uri() for file in tmp_path.glob("*.html")), *(f"/{path}" for path in paths)):
        page.goto(address)
        text = page.locator("main").text_content()
        assert MARKUP in text and not {"\x1b", "\u202e"} & set(text), address
        assert page.locator("img, main script").count() == 0 and page.evaluate("window.ran") is None, address
    assert "My reasons." in text


def test_the_link_leaves_its_token_only_in_a_cookie_that_scripts_cannot_read(page, family, server):
    page.context.clear_cookies()
    assert page.goto("/").status == 403
    expect(page.locator("main")).to_contain_text("Open the link")
    page.goto(server.link)
    expect(page.locator("#runs")).to_contain_text("my task.py")
    assert server.token not in page.url + page.content() + page.evaluate("document.cookie + document.referrer")


def test_a_rejection_follows_the_source_to_every_page(page, family):
    store, run, seed, middle, best = family
    api.review(best.id, "rejected", runs=store.folder)
    again = add(store, start_run(store), best.source, timed(1.0))
    page.goto("/")
    expect(page.locator("#champions .id")).to_have_text([middle.id])
    expect(page.locator("#runs tbody tr").first).to_contain_text("no winner rejected")
    for order in ("rank", "time", "speedup"):
        page.goto(f"/runs/{run.id}?show=correct&sort={order}")
        expect(ids_in_table(page)).to_have_text([middle.id, seed.id, best.id])
    expect(page.locator("#standings tr", has=page.locator(".tag.winner"))).to_contain_text(middle.id)
    page.goto(f"/candidates/{again.id}")
    expect(page.locator(".remark")).to_contain_text(f"The same source was rejected as {best.id}")


def test_a_selection_holds_back_only_its_own_part_and_says_so(page, family):
    store, run, _, _, best = family
    page.goto(f"/runs/{run.id}")
    page.locator("section.winner .command code").select_text()
    better = add(store, run, "BLOCK = 24\n", timed(0.8), best)
    expect(ids_in_table(page).first).to_have_text(better.id)
    expect(page.get_by_text("updates when you deselect")).to_be_in_viewport()
    assert page.evaluate("getSelection().toString()").startswith("maxagent export")
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("section.winner")).to_contain_text(better.id)
    expect(page.get_by_text("updates when you deselect")).to_be_hidden()


def test_a_comment_outlives_a_switch_of_the_diff_and_a_double_click_sends_it_once(page, family):
    store, _, _, middle, best = family
    page.goto(f"/candidates/{best.id}")
    page.get_by_label("Comment").fill("Half a thought")
    page.get_by_role("link", name="Seed", exact=True).click()
    expect(page.locator(".code.removed")).to_have_text("BLOCK = 8")
    page.get_by_label("Compare with").fill(middle.id)
    page.keyboard.press("Enter")
    expect(page.locator(".code.removed")).to_have_text("BLOCK = 16")
    expect(page.get_by_label("Comment")).to_have_value("Half a thought")

    page.evaluate("const send = fetch; posts = 0; fetch = (to, how) => (posts += !!how?.body, send(to, how)); 0")
    reject = page.get_by_role("button", name="Reject")
    reject.evaluate("button => { button.click(); button.click(); }")
    expect(page.locator("h1")).to_contain_text("rejected")
    reject.dispatch_event("click", {"detail": 2})  # A second click that comes after the answer to the first.
    assert page.evaluate("posts") == 1
    assert [review.comment for review in store.standings.reviews(best.id)] == ["Half a thought"]
    page.reload()
    expect(page.get_by_label("Comment")).to_have_value("")


def test_a_comment_outlives_a_restart_of_the_server(page, family):
    store, _, _, _, best = family
    send = page.get_by_role("button", name="Comment")
    with served(store.folder) as first:
        page.goto(f"{first.url}/candidates/{best.id}?token={first.token}")
        page.get_by_label("Comment").fill("An hour's work")
    expect(page.locator("#connection")).to_have_text("The server is not answering.")
    with served(store.folder, first.port) as second:
        send.click()
        expect(page.get_by_role("alert")).to_contain_text("Open the new link")
        expect(page.get_by_label("Comment")).to_have_value("An hour's work")
        assert store.standings.reviews(best.id) == []
        page.goto(second.link)
        page.get_by_role("link", name=best.id).click()
        send.click()
        expect(page.locator(".remark p")).to_have_text(["An hour's work"])


def test_the_lineage_draws_each_child_below_and_inside_its_parent(page, store):
    run = start_run(store)
    line = [add(store, run, "A = 0\n", timed(9.0))]
    for number in range(1, 8):
        line.append(add(store, run, f"A = {number}\n", timed(9.0 - number), line[-1]))
    sibling = add(store, run, "B = 1\n", timed(1.5), line[0])
    page.goto(f"/runs/{run.id}")
    *boxes, beside = (page.locator(".tree").get_by_text(member.id).bounding_box() for member in (*line, sibling))
    assert all(parent["x"] < child["x"] and parent["y"] < child["y"] for parent, child in itertools.pairwise(boxes))
    assert beside["x"] == boxes[1]["x"]


def test_a_phone_shows_times_rejections_and_whole_names(page, family):
    store, run, _, _, best = family
    names = "accumulator_scratch_reference", "dimension_semantics_of_the_grid", "preferred_element_type"
    wordy = add(store, run, "x = {}.{}({}=1)\n".format(*names), timed(0.5), best, "A long note. " * 9)
    api.review(wordy.id, "rejected", runs=store.folder)
    page.set_viewport_size(PHONE)
    page.goto(f"/runs/{run.id}")
    row = page.locator("#standings tr", has_text=wordy.id)
    for part in (row.locator(".time"), row.locator(".tag.compiled"), row.locator(".tag.rejected")):
        box = part.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= PHONE["width"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.goto(f"/candidates/{wordy.id}")
    for name in names:
        lines = "name => find(name) && new Set([...getSelection().getRangeAt(0).getClientRects()].map(r => r.y)).size"
        assert page.evaluate(lines, name) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_models_replies_and_costs_are_shown(page, family):
    store, run, _, _, best = family
    add_call(store, run, "small", "Unroll the loop.\nIt hides the latency.", 0.0042)
    add_call(store, run, "small", "Use wider blocks.\nThey fill the MXU.", 0.25)
    add_call(store, run, "local", "OK", None)
    idea = add(store, run, "BLOCK = 48\n", timed(0.5), best, "Unroll the loop.", "edit by small")
    page.goto(f"/runs/{run.id}")
    spent = "3 model calls, 3,600 tokens in and 1,020 out, an estimated $0.25 without the calls to local"
    expect(page.locator("#heading")).to_contain_text(spent)
    page.locator("#standings").get_by_role("link", name=idea.id).click()
    page.get_by_text("small, 1,200 tokens in and 340 out, an estimated $0.0042").click()
    expect(page.locator(".reply pre:visible")).to_have_text("Unroll the loop. It hides the latency.")


def test_open_pages_follow_a_measurement_and_the_lineage_shows_its_ratio(page, family):
    store, run, _, _, best = family
    page.goto(f"/candidates/{best.id}")
    store.standings.add_measurement(best.id, timed(0.8, "measured"))
    expect(page.locator(".sides .added")).to_contain_text("0.8 ms measured")
    page.goto(f"/runs/{run.id}")
    expect(page.locator(".tree .chosen")).to_contain_text("2.50× XLA's speed")


def test_a_kernel_that_is_wrong_on_the_device_loses_its_win(page, family):
    store, run, _, middle, best = family
    store.standings.add_measurement(best.id, failed("17% of the values differ", "wrong") | {"evidence": "measured"})
    page.goto(f"/runs/{run.id}")
    expect(page.locator("#standings tr", has=page.locator(".tag.winner"))).to_contain_text(middle.id)
    row = page.locator("#standings tr", has_text=best.id)
    expect(row).to_contain_text("wrong on the device")
    expect(row.locator(".tag.correct")).to_have_count(0)
    row.get_by_role("link").click()
    expect(page.locator("h1 .tag")).to_have_text(["wrong"])
    expect(page.get_by_text("17% of the values differ").first).to_be_visible()
    expect(page.get_by_role("button", name="Approve").or_(page.get_by_text("Ship it"))).to_have_count(0)


def test_a_tpu_run_shows_estimates_as_such_with_the_chips_diagnosis(page, store):
    run = start_run(store, "tpu-v6e")
    diagnosis = {"time_shares": {"MXU": 0.7, "HBM": 0.3}, "vmem_bytes": 3 * 2**20, "vmem_limit_bytes": 32 * 2**20}
    seed = add(store, run, "BLOCK = 128\n", timed(1.0, basis="lowered", diagnosis=diagnosis), operator="seed")
    add(store, run, "BLOCK = 8\n", timed(0.6, basis="lowered", time_is_lower_bound=True), seed)
    add(store, run, "BLOCK = 100\n", failed("a block's last axis is no multiple of 128") | {"basis": "lowered"}, seed)
    page.goto(f"/runs/{run.id}")
    expect(page.locator("#standings .time")).to_have_text(["1 ms", "≥ 0.6 ms"])
    expect(page.locator("main .tag.measured")).to_have_count(0)
    expect(page.locator("section.winner")).to_contain_text("No device has timed it")
    expect(page.locator(".causes")).to_contain_text("no multiple of 128")
    page.locator("section.winner").get_by_role("link", name=seed.id).click()
    for text in ("MXU 70%, HBM 30%", "3.0 of 32 MiB", "Lowered, but not compared in full", "--target tpu-v6e"):
        expect(page.get_by_text(text)).to_be_visible()


def test_a_training_migration_shows_its_losses_and_all_of_its_report(page, store, tmp_path):
    module = ModuleStatus(
        "net.py", "Net", "verified", "it matches", 0.0, True, Precision("agrees", "", 4e-3, 3e-3, 2e-3)
    )
    run, result = add_migration(
        store,
        tmp_path / "out",
        [module],
        {"a.py": ("a", "b"), "net.py": (FILLER, FILLER)},
        {"tests": "parity_tests"},
        training=TrainingStatus("mismatch", "loss 2 is 1.9, and PyTorch's is 1.7", 0.1, 0.2, [[2.3, 2.3], [1.7, 1.9]]),
        unrun_lines={"net.py": [3, 4, 5, 9]},
        problems={"old.py": "syntax error on line 1"},
        left_alone={"data": "a data folder"},
        notes=["Data loading stays on PyTorch."],
        repairs=[Repair("net.py", "Net.__call__", "small")],
    )
    page.goto("/")
    expect(page.locator("#runs")).to_contain_text("1 of 1 modules verified, training mismatch")
    page.goto(f"/runs/{run.id}")
    page.get_by_text("The loss at each backward pass").click()
    expect(page.locator("#training tbody tr:visible").last.locator("td")).to_have_text(["2", "1.7", "1.9"])
    shown = page.locator("main").text_content()
    report = report_text.markdown(result, True, result.out).partition("\n")[2].replace("| Detail |", "|")
    phrases = [phrase.strip() for phrase in re.split(r"[|\n]", re.sub(r"```\w*|`|## |---|\\", "", report))]
    assert [phrase for phrase in phrases if phrase not in shown] == []
    page.get_by_role("link", name="3-5").click()
    expect(page.locator(".n:target + .code.unrun")).to_have_text("line_2 = 2")


def test_an_open_migration_says_that_it_is_superseded_and_links_to_the_current_one(page, store, tmp_path):
    out, good, bad = tmp_path / "out", "y = x\n", "y = 2 * x\n"
    out.mkdir()
    (out / "net.py").write_text(good)
    first, _ = add_migration(store, out, [ModuleStatus("net.py", "Net", "verified", "")], {"net.py": ("y\n", good)})
    add_migration(store, tmp_path / "another", [], {})
    page.goto(f"/runs/{first.id}")
    expect(page.locator(".statuses .tag.verified")).to_be_visible()
    (out / "net.py").unlink()
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("edited after this check: net.py")
    (out / "net.py").write_text(bad)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("edited after this check: net.py")
    files = {"a.py": ("a", "b"), "net.py": ("y\n", bad)}
    add_migration(store, out, [ModuleStatus("net.py", "Net", "mismatch", "")], files, {"only_verifies": True})
    expect(page.get_by_role("alert")).to_contain_text("superseded")
    expect(page.locator(".tag.verified")).to_have_count(0)
    page.get_by_role("link", name="See the current statuses").click()
    expect(page.locator(".statuses")).to_have_text("Net mismatch")
    expect(page.locator(".code.added")).to_have_text(bad)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.goto("/")
    expect(page.locator("#runs .tag")).to_have_text(["finished", "finished", "superseded"])
