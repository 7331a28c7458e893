"""The search's own logic, against made-up times."""

import itertools
import math
from types import SimpleNamespace

import pytest

from maxagent.evolve import Mutation
from maxagent.evolve.budget import Budget
from maxagent.evolve.confirmation import confirm_winner
from maxagent.evolve.search import Proposal, Search
from maxagent.judge import CheckResult
from maxagent.kernels.knobs import read_knobs
from maxagent.progress import ignore
from maxagent.runs import Store

BOWL = "A = 0\nB = 0\nC = 0\nKNOBS = " + repr(dict.fromkeys("ABC", tuple(range(8))))


def bowl(source, **_):
    """Least at A=6, B=2 and C=5."""
    return 1 + math.dist([knob.value for knob in read_knobs(source)], [6, 2, 5])


class Timed:
    """`time_of` gives None for a wrong kernel."""

    width = 2

    def __init__(self, time_of, basis="compiled"):
        self._time_of, self.time_source = time_of, basis

    def start(self, source, **options):
        time = self._time_of(source, **options)
        facts = {"basis": self.time_source, "full_shape_checked": "full_shape" in options}
        return lambda: CheckResult("correct" if time else "wrong", "", "cpu", "estimated", time, **facts)


def search(folder, time_of, *budgets, seeds=(BOWL,), seed=0, operators=(), target="cpu"):
    """Each budget is one sitting. Gives the candidates, the reason for stopping and the confirmed winner."""
    with Store(folder) as store:
        run = store.add_search_run("made up", target, {"seed": seed, "timeout": 120})
        for budget in budgets:
            sitting = Search(store, run, Timed(time_of), ignore, operators)
            reason = sitting.go([Proposal(source, "seed") for source in seeds], budget)
        winner = confirm_winner(store, run, Timed(time_of), 1, ignore)
        return store.candidates(run), reason, winner


def test_it_is_repeatable_repeats_nothing_and_climbs(tmp_path):
    searches = [search(tmp_path / str(seed), bowl, Budget(40, None), seed=seed) for seed in (0, 0, 1, 2, 3)]
    sources = [[candidate.source for candidate in candidates] for candidates, _, _ in searches]
    assert sources[0] == sources[1] != sources[2]
    assert all(len(set(each)) == 40 for each in sources)
    assert [winner.result["time_ms"] for _, _, winner in searches] == [1] * 5  # By chance, one time in thirteen.


def test_a_search_starts_from_what_won_before_on_its_chip(tmp_path):
    def first_child(seed, source=BOWL, target="cpu"):
        child = search(tmp_path, bowl, Budget(2, None), seeds=[source], seed=seed, target=target)[0][1]
        return child.operator, [knob.value for knob in read_knobs(child.source)]

    best = BOWL.replace("A = 0\nB = 0\nC = 0", "A = 6\nB = 2\nC = 5")
    search(tmp_path, bowl, Budget(1, None), seeds=[best])
    assert first_child(1) == ("recall", [6, 2, 5])
    other_sizes = "A = 1\nB = 1\nC = 1\nKNOBS = " + repr(dict.fromkeys("ABC", (1, 2, 4, 8)))
    assert first_child(2, other_sizes) == ("recall", [8, 2, 4])
    assert first_child(1) == ("recall", [6, 2, 5])  # The same command again, although there is a newer lesson.
    assert first_child(3, target="tpu-v6e")[0] != "recall"
    assert first_child(4, BOWL.replace("C", "D"))[0] != "recall"


def test_a_resumed_search_repeats_nothing_and_ends_when_all_was_tried(tmp_path):
    small = BOWL.replace(repr(tuple(range(8))), "(0, 1, 2)")
    candidates, reason, _ = search(tmp_path, bowl, Budget(9, None), Budget(99, None), seeds=[small])
    assert (len(candidates), len({candidate.source for candidate in candidates})) == (27, 27)
    assert reason == "every setting of the knobs was tried"


def test_stagnation_stops_it(tmp_path):
    candidates, reason, _ = search(tmp_path, lambda *_, **__: 1.0, Budget(None, None, 5))
    assert len(candidates) in (6, 7) and "last 5" in reason


def test_a_young_structure_is_tuned_before_it_is_given_up(tmp_path):
    def time_of(source, **_):
        return bowl(source) ** 2 / 8 if "YOUNG" in source else 3.0

    _, _, winner = search(tmp_path, time_of, Budget(40, None), seeds=[BOWL, f"{BOWL}\nYOUNG = True"])
    assert time_of(f"{BOWL}\nYOUNG = True") > 9 and "YOUNG" in winner.source


def test_an_operator_that_pays_is_plugged_in_and_preferred(tmp_path):
    class Appending:
        weight = 1.0

        def __init__(self, name):
            self.name = name

        def mutate(self, parent, population, rng):
            return Mutation(f"{parent.source}\n{self.name}_{rng.randrange(10**9)} = 1", self.name)

    operators = [Appending("helps"), Appending("idles")]
    candidates, _, _ = search(
        tmp_path,
        lambda source, **_: 0.9 ** source.count("helps"),
        Budget(60, None),
        seeds=["X = 1"],
        operators=operators,
    )
    used = [candidate.operator for candidate in candidates]
    assert used.count("helps") > 3 * used.count("idles")


def test_a_winner_that_fails_at_the_full_shape_gives_way(tmp_path):
    def time_of(source, full_shape=False, **_):
        return None if full_shape and bowl(source) == 1 else bowl(source)

    candidates, _, winner = search(tmp_path, time_of, Budget(40, None))
    assert [bowl(candidate.source) for candidate in candidates if not candidate.is_correct] == [1]
    assert (winner.result["time_ms"], winner.result["confirmed"]) == (2, True)


def sit(store, run, evaluator, evaluations, stagnation=None):
    """One sitting of a run. Gives a function that confirms its winner, and the candidates that it added."""
    before = store.count(run)
    Search(store, run, evaluator, ignore).go([Proposal(BOWL, "seed")], Budget(evaluations, None, stagnation))
    return lambda: confirm_winner(store, run, evaluator, 1, ignore), store.candidates(run)[before:]


@pytest.fixture
def store_and_run(tmp_path):
    with Store(tmp_path) as store:
        yield store, store.add_search_run("made up", "cpu", {"seed": 0, "timeout": 120})


@pytest.mark.parametrize(("earlier", "later"), [("lowered", "compiled"), ("compiled", "lowered")])
@pytest.mark.parametrize("scale", [0.01, 100])
def test_a_search_goes_on_climbing_when_libtpu_comes_or_goes(store_and_run, earlier, later, scale):
    def elsewhere(source, **_):
        """The other source sees another best setting, at times of another order."""
        return scale * (1 + math.dist([knob.value for knob in read_knobs(source)], [5, 3, 4]))

    _, old = sit(*store_and_run, Timed(bowl, earlier), 30)
    confirm, new = sit(*store_and_run, Timed(elsewhere, later), 60, stagnation=20)
    leaders = sorted(old, key=lambda candidate: candidate.rank_key)[:5]
    assert [(again.parent, again.source) for again in new[:5]] == [(leader.id, leader.source) for leader in leaders]
    assert new[5].operator == "seed" and {child.parent for child in new[6:]} <= {parent.id for parent in new}
    assert len({candidate.source for candidate in new}) == len(new)
    assert min(candidate.result["time_ms"] for candidate in new) == scale

    winner = confirm().result
    assert (winner["basis"], winner["confirmed"], winner["full_shape_checked"]) == ("compiled", True, True)
    assert winner["time_ms"] == (scale if later == "compiled" else leaders[0].result["time_ms"])
    _, third = sit(*store_and_run, Timed(elsewhere, later), len(old) + len(new) + 2)
    assert "rejudge" not in [candidate.operator for candidate in third]


def test_a_measured_search_climbs_by_the_paired_ratio_on_a_machine_that_slows_down(store_and_run):
    slowdowns = itertools.count(1)

    def start(source, seed=None, **_):
        time, slowdown = bowl(source), next(slowdowns) ** 3
        figures = {"speedup": 9 / time, "seed_speedup": seed and bowl(seed) / time}
        return lambda: CheckResult("correct", "", "cpu", "measured", time * slowdown, 9 * slowdown, **figures)

    confirm, _ = sit(*store_and_run, SimpleNamespace(width=2, time_source="measured", start=start), 40)
    winner = confirm()
    assert (bowl(winner.source), winner.result["seed_speedup"]) == (1, bowl(BOWL))


def test_a_search_stops_breeding_from_what_is_rejected_while_it_runs_or_rests(store_and_run):
    store, run = store_and_run
    rejected, announced = {}, []

    def reject_the_winner(update=None):
        if update and update.barred:
            announced.append(update.barred)
        if update is None or update.completed == 6:
            store.standings.add_review(winner := store.standings.winner(run.id).id, "rejected", "")
            rejected[winner] = store.count(run)

    evaluator = Timed(bowl)
    evaluator.width = 1
    Search(store, run, evaluator, reject_the_winner).go([Proposal(BOWL, "seed")], Budget(14, None))
    assert announced == list(rejected)
    reject_the_winner()
    confirm, _ = sit(store, run, evaluator, 22)
    candidates = store.candidates(run)
    assert len(rejected) == 2 and len({candidate.source for candidate in candidates}) == 22
    for name, since in rejected.items():
        assert name not in [candidate.parent for candidate in candidates[since:]]
    assert confirm().id not in rejected


def test_a_search_whose_seed_was_rejected_in_another_run_says_so(store_and_run, tmp_path):
    store, run = store_and_run
    store.standings.add_review(sit(store, run, Timed(bowl), 1)[1][0].id, "rejected", "")
    candidates, reason, winner = search(tmp_path, bowl, Budget(9, None))
    assert (len(candidates), winner) == (1, None) and f"review {candidates[0].id} --approve" in reason


def test_a_compiler_gets_to_see_what_only_our_rules_refused(store_and_run):
    store, run = store_and_run
    refusal = CheckResult("invalid", "too much VMEM", "cpu", "estimated", basis="lowered")
    store.add_candidate(run, BOWL, refusal.to_json(), {}, operator="seed")
    assert sit(store, run, Timed(bowl, "lowered"), 2)[1][0].source != BOWL
    assert BOWL in [candidate.source for candidate in sit(store, run, Timed(bowl, "compiled"), 4)[1]]


@pytest.mark.parametrize(
    ("first", "second", "verdict", "expected"),
    [
        ("compiled", "lowered", "wrong", ("wrong", "lowered", None)),
        ("compiled", "lowered", "invalid", ("correct", "compiled", 2.0)),
        ("lowered", "compiled", "invalid", ("invalid", "compiled", None)),
        ("lowered", "compiled", "correct", ("correct", "compiled", 7.0)),
    ],
)
def test_a_second_check_on_another_basis(store_and_run, first, second, verdict, expected):
    store, run = store_and_run
    sit(store, run, Timed(lambda *_, **__: 2.0, first), 1)
    result = CheckResult(verdict, "", "cpu", "estimated", 7.0 if verdict == "correct" else None, basis=second)
    evaluator = SimpleNamespace(time_source=second, start=lambda *_, **__: lambda: result)
    confirm_winner(store, run, evaluator, 1, ignore)
    (stored,) = (candidate.result for candidate in store.candidates(run))
    assert (stored["verdict"], stored["basis"], stored["time_ms"]) == expected


@pytest.mark.parametrize(
    ("time_source", "evaluations", "action", "limit"),
    [
        ("compiled", 1, "at the full shape", "at most 12 minutes"),
        ("measured", 1, "by timing it again.", "at most 2 minutes"),
        ("measured", 9, "in turns with its seed", "at most 6 minutes"),
    ],
)
def test_a_second_check_is_announced_with_its_limit_before_it_starts(
    store_and_run, time_source, evaluations, action, limit
):
    sit(*store_and_run, Timed(bowl), evaluations)
    updates, shown_at_the_start = [], []

    def start(source, **options):
        shown_at_the_start.extend(update.message for update in updates if update.notable)
        return Timed(bowl).start(source, **options)

    winner = confirm_winner(*store_and_run, SimpleNamespace(time_source=time_source, start=start), 600, updates.append)
    (message,) = shown_at_the_start
    assert message.startswith(f"Confirming {winner.id}") and action in message and limit in message


def test_a_run_without_times_is_judged_once_and_then_tuned_where_there_are_times(tmp_path):
    correct = CheckResult("correct", "", "h100", None, basis="lowered")
    untimed = SimpleNamespace(time_source="lowered", start=lambda source: lambda: correct)
    seeds = [Proposal(BOWL, "draft")]
    with Store(tmp_path) as store:
        run = store.add_search_run("made up", "h100", {"seed": 0})
        for _ in range(2):
            assert "no times" in Search(store, run, untimed, ignore).judge_only(seeds, Budget(9, None))
            assert store.count(run) == 1
        Search(store, run, Timed(bowl), ignore).go(seeds, Budget(9, None))
        assert [candidate.operator for candidate in store.candidates(run)[:2]] == ["draft", "rejudge"]
        assert store.best_candidate(run).result["time_ms"] < bowl(BOWL)


class Screened(Timed):
    """Gives times without a check when it is asked to. `is_right` decides a check, and `checked` lists them."""

    def __init__(self, is_right):
        super().__init__(bowl)
        self._is_right, self.checked = is_right, []

    def start(self, source, skip_correctness=False):
        if skip_correctness:
            return lambda: CheckResult("unverified", "", "cpu", "estimated", bowl(source), basis="compiled")
        self.checked.append(source)
        return Timed(lambda source: self._is_right(source) and bowl(source)).start(source)


def screened_search(folder, is_right, evaluations, operator="draft", operators=(), **origin):
    evaluator = Screened(is_right)
    with Store(folder) as store:
        run = store.add_search_run("made up", "cpu", {"seed": 0, "timeout": 120})
        sitting = Search(store, run, evaluator, ignore, operators, screens=True)
        sitting.go([Proposal(BOWL, operator, **origin)], Budget(evaluations, None))
        best = store.best_candidate(run)
        return store.candidates(run), evaluator.checked, best, best and store.gain_over_seed(best)


def test_screening_breeds_the_same_candidates_and_checks_only_the_fastest(tmp_path):
    candidates, checked, best, gain = screened_search(tmp_path / "screened", lambda _: True, 20)
    all_checked, _, winner = search(tmp_path / "plain", bowl, Budget(20, None))
    assert [candidate.source for candidate in candidates] == [candidate.source for candidate in all_checked]
    assert checked == [best.source] == [winner.source]
    assert [candidate for candidate in candidates if candidate.is_correct] == [best]
    assert gain.speedup == pytest.approx(bowl(BOWL) / bowl(best.source))


def test_screening_goes_down_the_ranking_past_fast_candidates_that_are_wrong(tmp_path):
    candidates, checked, best, _ = screened_search(tmp_path, lambda source: bowl(source) > 2.2, 40)
    assert best.source in checked and len(checked) < 20
    faster = [candidate for candidate in candidates if bowl(candidate.source) < bowl(best.source)]
    assert faster and {candidate.result["verdict"] for candidate in faster} == {"wrong"}


def test_screening_gives_up_a_structure_whose_draft_is_wrong_too(tmp_path):
    candidates, checked, best, _ = screened_search(tmp_path, lambda _: False, 20)
    assert best is None and len(checked) == 3 and checked[-1] == BOWL
    assert not any(candidate.result["time_ms"] for candidate in candidates)


def test_screening_only_estimates_a_built_in_seed(tmp_path):
    _, checked, best, _ = screened_search(tmp_path, lambda _: True, 6, "seed", is_built_in=True)
    assert checked == [best.source] != [BOWL]


def test_screening_checks_at_once_what_a_person_or_a_model_wrote(tmp_path):
    def mutate(parent, population, rng):
        return Mutation(f"{parent.source}\nD = {rng.random()}", "")

    own = SimpleNamespace(name="own", weight=5, mutate=mutate)
    candidates, checked, _, _ = screened_search(tmp_path, lambda _: True, 20, "seed", [own])
    written = [candidate.source for candidate in candidates if candidate.operator in ("seed", "own")]
    assert len(written) > 1 and checked[: len(written)] == written


def test_the_next_fastest_is_checked_if_a_screened_winner_fails_at_the_full_shape(tmp_path):
    evaluator = Screened(lambda _: True)
    with Store(tmp_path) as store:
        run = store.add_search_run("made up", "cpu", {"seed": 0, "timeout": 120})
        sitting = Search(store, run, evaluator, ignore, screens=True)
        sitting.go([Proposal(BOWL, "draft")], Budget(8, None))
        fastest, second, *_ = sorted((candidate.source for candidate in store.candidates(run)), key=bowl)
        at_full_shape = Timed(lambda source, **_: source != fastest and bowl(source))
        assert confirm_winner(store, run, at_full_shape, 1, ignore, sitting.check_next_fastest).source == second


def test_a_fast_draft_that_is_wrong_does_not_make_a_screened_search_stagnate(tmp_path):
    class WithCheat(Screened):
        def start(self, source, skip_correctness=False):
            if source == "CHEAT = 1" and skip_correctness:
                return lambda: CheckResult("unverified", "", "cpu", "estimated", 0.1, basis="compiled")
            return super().start(source, skip_correctness)

    with Store(tmp_path) as store:
        run = store.add_search_run("made up", "cpu", {"seed": 0, "timeout": 120})
        sitting = Search(store, run, WithCheat(lambda source: source != "CHEAT = 1"), ignore, screens=True)
        sitting.go([Proposal("CHEAT = 1", "draft"), Proposal(BOWL, "draft")], Budget(None, None, stagnation=5))
        assert store.count(run) - store.best_candidate(run).number > 5


def test_a_candidate_that_is_rejected_during_its_check_gets_a_successor(tmp_path):
    evaluator = Screened(lambda _: True)
    with Store(tmp_path) as store:

        def reject_the_first(update):
            if update.message.startswith("Checking") and not evaluator.checked:
                store.standings.add_review(update.message.split()[1], "rejected", "")

        run = store.add_search_run("made up", "cpu", {"seed": 0, "timeout": 120})
        Search(store, run, evaluator, reject_the_first, screens=True).go([Proposal(BOWL, "draft")], Budget(8, None))
        assert store.best_candidate(run).source == evaluator.checked[1]
