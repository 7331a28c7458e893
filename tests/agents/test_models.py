"""Both providers, through their real clients, under every fault."""

import email.utils
import time

import pytest
from scripted import HANG, KEY, Raw, chat, error, gemini

from maxagent import InputError, Llm
from maxagent.agents.models import LlmClient, ModelUnavailable
from maxagent.runs import Store


@pytest.fixture(params=["gemini", "compatible"])
def connect(request, script, tmp_path, monkeypatch):
    """Each call gives a fresh client for one run, as a resume would."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Store(tmp_path) as store:
        run = store.add_search_run("matmul", "cpu", {})
    place = {"endpoint": script.url} if request.param == "compatible" else {}

    def client(**settings):
        return LlmClient(Llm("some-model", **place, **settings), tmp_path, run, client.updates.append)

    client.updates, client.reply = [], gemini if request.param == "gemini" else chat
    return client


def test_a_call_is_announced_stored_and_never_made_twice(connect, script, tmp_path):
    script.answers = ["Hello."]
    first, again = (connect(price=(2, 10)).ask("greet", f"My key is {KEY}.", "some-model") for _ in range(2))
    assert first == again and len(script.prompts) == 1
    assert (first.reply, first.flaw, first.input_tokens, first.output_tokens) == ("Hello.", None, 1000, 100)
    assert first.cost == pytest.approx(0.003)
    assert "Source code will be sent" in connect.updates[0].message
    assert KEY in str(script.requests[0][1]) and KEY.encode() not in (tmp_path / "maxagent.db").read_bytes()


def test_passing_faults_are_waited_out(connect, script):
    script.answers = [error(500, "oops"), HANG, Raw("<html>a proxy</html>"), "At last."]
    assert connect(timeout=0.3).ask("greet", "Hi.", "some-model").reply == "At last."


def test_the_providers_own_delay_is_kept(connect, script):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.5s"}]
    slow_down = Raw("{}", 429, {"Retry-After": "0.5"}) if connect.reply is chat else error(429, "", details=details)
    script.answers, llm = ["Warm.", slow_down, "Now."], connect()
    llm.ask("warm", "Hi.", "some-model")
    start = time.monotonic()
    assert llm.ask("greet", "Hi.", "some-model").reply == "Now." and time.monotonic() - start >= 0.5


def test_a_long_delay_is_kept_and_its_end_is_named(connect, script):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "36000s"}]
    until = email.utils.formatdate(time.time() + 36000, usegmt=True)
    script.otherwise = (
        Raw("{}", 429, {"Retry-After": until}) if connect.reply is chat else error(429, "", details=details)
    )
    llm = connect()
    with pytest.raises(ModelUnavailable, match=r"until \d{4}-\d\d-\d\d \d\d:\d\d"):
        llm.ask("greet", "Hi.", "some-model")
    assert len(script.prompts) == 1 and llm.seconds_away == pytest.approx(36000, abs=60)
    assert llm.trouble in connect.updates[-1].message


@pytest.mark.parametrize("connect", ["gemini"], indirect=True)
def test_a_paused_reply_is_continued_only_within_the_cap(connect, script):
    paused = gemini("On and ", "CONTINUATION", continuationToken="bW9yZQ==")
    script.answers, script.otherwise = [paused, "off."], paused
    whole = connect().ask("whole", "Hi.", "some-model")
    assert (whole.reply, whole.flaw, whole.input_tokens, whole.output_tokens) == ("On and off.", None, 2000, 200)
    assert script.requests[1][2]["continuationToken"] == "bW9yZQ=="
    endless = connect(max_tokens=2200 + 3500).ask("endless", "Hi. " * 625, "some-model")
    assert "cut off" in endless.flaw and 2000 < endless.input_tokens + endless.output_tokens <= 3500


@pytest.mark.parametrize("connect", ["compatible"], indirect=True)
def test_a_prompt_that_the_server_cut_is_noticed_and_asked_again_later(connect, script, tmp_path):
    prompt = "out_ref[...] = jnp.dot(left_ref[...], right_ref[...])\n" * 400
    script.answers = [chat("A guess.", prompt_tokens=2048), "An answer."]
    with pytest.raises(ModelUnavailable, match=r"read only 2,048 tokens .* longer context"):
        connect().ask("write", prompt, "some-model")
    with Store(tmp_path) as store:
        assert store.calls.usage([store.search_run(None)]).input_tokens == 2048
    assert connect().ask("write", prompt, "some-model").reply == "An answer."


@pytest.mark.parametrize("connect", ["compatible"], indirect=True)
def test_a_small_cut_is_noticed_by_a_full_context(connect, script):
    prompt = "accumulator " * 1200
    script.answers = [chat("A guess.", prompt_tokens=count) for count in (4095, 4200, 4096)]
    with pytest.raises(ModelUnavailable, match="all that its context holds"):
        connect().ask("first", prompt, "some-model")
    llm = connect()  # Once the model has taken more, such a count is chance.
    assert [llm.ask(purpose, prompt, "some-model").flaw for purpose in "ab"] == [None, None]


@pytest.mark.parametrize("connect", ["compatible"], indirect=True)
def test_googles_delay_is_kept_behind_a_compatible_endpoint(connect, script):
    script.otherwise, llm = Raw([error(429, "", details=[{"retryDelay": "7200s"}]).body], 429), connect()
    with pytest.raises(ModelUnavailable, match="until"):
        llm.ask("greet", "Hi.", "some-model")
    assert llm.seconds_away == pytest.approx(7200, abs=60)


def test_an_outage_is_shown_once_and_then_left_alone(connect, script):
    script.otherwise, llm = error(503, "overloaded"), connect()
    for purpose in "ab":
        with pytest.raises(ModelUnavailable, match="overloaded"):
            llm.ask(purpose, "Hi.", "some-model")
    assert len(script.prompts) == 4 and sum("Going on with rules" in update.message for update in connect.updates) == 1


def test_replies_that_cannot_be_used_say_why(connect, script):
    is_gemini = connect.reply is gemini
    blocked = Raw({"promptFeedback": {"blockReason": "SAFETY"}}) if is_gemini else chat(None, "content_filter")
    script.answers = [connect.reply("def f(", "MAX_TOKENS" if is_gemini else "length"), blocked, " "]
    flaws = [connect().ask(purpose, "Hi.", "some-model").flaw for purpose in "abc"]
    assert [word in flaw for word, flaw in zip(("cut off", "blocked", "empty"), flaws, strict=True)] == [True] * 3


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_bad_key_or_name_fails_at_once_with_the_providers_words(connect, script, status):
    script.otherwise = error(status, f"{KEY} is not valid.")
    with pytest.raises(InputError, match=r"\[key\] is not valid"):
        connect().ask("greet", "Hi.", "some-model")
    assert len(script.prompts) == 1


def test_a_key_that_is_revoked_later_is_an_outage(connect, script):
    script.answers, script.otherwise, llm = ["Fine.", error(400, "too long")], error(403, "revoked"), connect()
    assert [llm.ask(purpose, "Hi.", "some-model").flaw for purpose in "ab"] == [None, "400 too long"]
    with pytest.raises(ModelUnavailable, match="revoked"):
        llm.ask("c", "Hi.", "some-model")


@pytest.mark.parametrize("cap", [{"max_tokens": 2400}, {"max_cost": 0.0024, "price": (1, 1)}])
def test_caps_hold_across_resumes_and_shorten_the_last_reply(connect, script, cap):
    for purpose in "ab":
        connect(**cap).ask(purpose, "Hi.", "some-model")
    body = script.requests[1][2]
    assert 1200 < (body.get("max_tokens") or body["generationConfig"]["maxOutputTokens"]) <= 1300
    with pytest.raises(ModelUnavailable, match="The cap of --max-"):
        connect(**cap).ask("c", "Hi.", "some-model")
    assert len(script.prompts) == 2


def test_vertex_is_chosen_by_the_environment(script, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", script.url)
    with Store(tmp_path) as store:
        run = store.add_search_run("matmul", "cpu", {})
    LlmClient(Llm(), tmp_path, run, print).ask("greet", "Hi.", "some-model")
    assert "publishers/google/models/some-model:generateContent" in script.requests[0][0]


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"endpoint": "localhost:8080", "models": "m"}, "not a URL"),
        ({"endpoint": "http://me:secret@localhost", "models": "m"}, "OPENAI_API_KEY"),
        ({"endpoint": "http://localhost"}, "needs a model"),
        ({"models": "unheard-of", "max_cost": 1}, "--price"),
        ({"max_cost": float("nan")}, "positive"),
    ],
)
def test_bad_settings_are_explained(settings, phrase):
    with pytest.raises(InputError, match=phrase):
        Llm(**settings)


def test_a_prompt_that_is_too_long_is_no_bad_key(connect, script):
    script.answers = [error(400, "The input token count exceeds the maximum."), "Hello.", error(400, "Not this.")]
    flaws = [connect().ask(purpose, "Hi.", "some-model").flaw for purpose in "abc"]
    assert "token count" in flaws[0] and flaws[1] is None and "Not this" in flaws[2]


def test_calls_from_before_a_price_was_given_count_towards_the_cap(connect):
    connect().ask("first", "Hi.", "some-model")
    with pytest.raises(ModelUnavailable, match="--max-cost"):
        connect(price=(10, 10), max_cost=0.011).ask("second", "Hi.", "some-model")


def test_a_price_is_for_the_models_that_have_none():
    listed = Llm().models[0]
    assert Llm([listed, "other"], price=(0, 0)).cost(listed, 1, 1) == Llm().cost(listed, 1, 1) > 0
    assert Llm(listed, price=(0, 0)).cost(listed, 1, 1) == 0


def test_a_key_with_a_line_break_is_refused_and_not_quoted(connect, monkeypatch):
    for variable in ("GEMINI_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(variable, "first-half\nsecond-half")
    with pytest.raises(InputError, match="line break") as refusal:
        connect().ask("greet", "Hi.", "some-model")
    assert "half" not in str(refusal.value)
