"""The pages in a real Chromium."""

import shutil

import pytest
from command import maxagent
from playwright.sync_api import expect, sync_playwright
from stores import add, failed, served, start_run, timed

import maxagent as api
from maxagent.kernels.workload import Workload
from maxagent.runs import Store

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=20_000)

MARKUP = '</td></pre></script></title>"\'><img src=x onerror="window.ran=1"><script>window.ran=1</script>{{7*7}}'
FILLER = "".join(f"line_{number} = {number}\n" for number in range(20))


@pytest.fixture
def page():
    with sync_playwright() as driver:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[only_loopback])
        page, problems, hosts = browser.new_page(), [], set()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2].partition(":")[0]))
        yield page
        browser.close()
    assert [one for one in problems if "ERR_CONNECTION" not in str(one)] == [] and hosts <= {"127.0.0.1", ""}


@pytest.fixture
def family(tmp_path):
    with Store(tmp_path / "runs") as store:
        run = start_run(store)
        seed = add(store, run, f"BLOCK = 8\n{FILLER}", timed(4.0), operator="seed")
        middle = add(store, run, f"BLOCK = 16\n{FILLER}", timed(3.0), seed, "BLOCK 8 → 16")
        best = add(store, run, f"BLOCK = 32\n{FILLER}", timed(1.0), middle, "BLOCK 16 → 32")
        for size in (64, 128):
            add(store, run, f"BLOCK = {size}\n", failed(f"it needs {size} MiB of VMEM"), best, f"BLOCK 32 → {size}")
        yield store, run, seed, middle, best


def ids_in_table(page):
    return page.locator("#standings tbody tr:visible td:first-child")


def test_from_the_run_list_to_an_approved_diff(page, family):
    store, _, seed, middle, best = family
    with served(store.folder) as url:
        page.goto(url)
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
    with served(store.folder) as url:
        with store.claimed(run):
            page.goto(f"{url}/runs/{run.id}")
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
    expect(page.get_by_text("The server is not answering")).to_be_visible()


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
    with served(store.folder) as url:
        page.goto(f"{url}/runs/{run.id}?show=correct&sort=time")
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


def test_a_migration_marks_what_never_ran_and_what_a_model_wrote(page, tmp_path):
    original = "class Net:\n    def forward(self, x):\n        if x is None:\n            return 0\n        return x\n"
    module = {"file": "a b.py", "name": "Net", "status": "verified", "reason": "matches", "error": 2e-7}
    repair = {"file": "a b.py", "function": "Net.__call__", "model": "m"}
    with Store(tmp_path) as store, served(tmp_path) as url:
        run = store.add_run(
            "migrate", "src", None, {}, {"modules": [module], "unrun_lines": {"a b.py": [4]}, "repairs": [repair]}
        )
        store.add_migrated_files(
            run, {"a b.py": (original, original.replace("forward", "__call__")), "a a.py": ("a", "b")}
        )
        page.goto(url)
        page.get_by_role("link", name="src").click()
        expect(page.locator(".list tbody tr")).to_contain_text("2e-07")
        page.locator(".list").get_by_role("link", name="a b.py").click()
        expect(page.locator(".code.unrun")).to_have_text(["return 0"])
        expect(page.locator(".n.by-model")).to_have_text(["2", "3", "4", "5"])


def test_markup_stays_text_on_every_page(page, tmp_path):
    with Store(tmp_path) as store, served(tmp_path) as url:
        run = start_run(store, MARKUP, Workload(MARKUP, "", {MARKUP: 1}))
        facts = {"notes": [MARKUP], "diagnosis": {"advice": MARKUP}}
        good = add(store, run, f"A = '{MARKUP}'\x1b[2J\u202e\n", timed(1.0, **facts), note=MARKUP, operator="edit by m")
        bad = add(store, run, MARKUP, failed(MARKUP), good, MARKUP, MARKUP)
        call = {"purpose": "", "model": MARKUP, "is_finished": True, "flaw": None, "cost": 0.5, "prompt": ""}
        store.calls.add(run, **call, input_tokens=7, output_tokens=9, reply=f"{MARKUP}\nMy reasons.")
        api.review(good.id, comment=MARKUP, runs=tmp_path)
        module = {"file": MARKUP, "name": MARKUP, "status": "verified", "reason": MARKUP, "error": None}
        moved = store.add_run("migrate", MARKUP, None, {}, {"modules": [module], "notes": [MARKUP]})
        store.add_migrated_files(moved, {MARKUP: (MARKUP, f"# {MARKUP}")})
        for one in (run, moved):
            (tmp_path / f"{one.id}.html").write_text(api.html_report(one.id, runs=tmp_path), encoding="utf-8")
        paths = (
            "",
            f"runs/{run.id}?search={MARKUP}",
            f"runs/{moved.id}",
            f"candidates/{bad.id}",
            f"candidates/{good.id}",
        )
        for address in (*(file.as_uri() for file in tmp_path.glob("*.html")), *(f"{url}/{path}" for path in paths)):
            page.goto(address)
            text = page.locator("main").text_content()
            assert MARKUP in text and not {"\x1b", "\u202e"} & set(text), address
            assert page.locator("img, main script").count() == 0 and page.evaluate("window.ran") is None, address
        assert "My reasons." in text
