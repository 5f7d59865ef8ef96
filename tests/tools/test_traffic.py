"""Acceptance by kind of request and by context, and what a grammar or a fall does to a report."""

import gzip
import re

import pytest

from ascend_spec.tools import files
from ascend_spec.tools.acceptance.causes import likely_causes
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.prompts import mixed
from ascend_spec.tools.acceptance.report import Report, Timing
from tests.support.canned_server import metrics_text

GOOD, BAD, CUT = {0: 1000, 1: 1000, 2: 3000}, {0: 4500, 1: 500}, {-1: 45000}


def metrics(*parts):
    """Each is (kind, context, drafts by the number accepted)."""
    rows = [(kind, context, *row) for kind, context, own in parts for row in own.items()]
    reached = [sum(n for *_, accepted, n in rows if accepted > place) for place in range(2)]
    drafted = 2 * sum(n for *_, accepted, n in rows if accepted >= 0)
    return metrics_text(sum(row[3] for row in rows), reached, drafted=drafted) + "".join(
        f'ascend_spec:drafts_total{{accepted="{a}",context="{c}",engine="0",kind="{k}"}} {n}.0\n'
        for k, c, a, n in rows
    )


def without_the_plugin(text):
    return text[: text.index("ascend_spec")]


@pytest.mark.parametrize(
    ("weak", "said"),
    [
        (
            ("seeded", "0-1k", BAD),
            "The seeded requests have a mean length of 1.10, and the others 2.40",
        ),
        (("grammar", "0-1k", BAD), "Requests with a grammar have a mean length of 1.10"),
        (("greedy", "16k-64k", BAD), "Contexts of 16k-64k tokens .* 1.10.*draft_window_size"),
    ],
)
def test_a_hint_names_the_weak_traffic(cli, save, weak, said):
    found = cli("acceptance", "--from", save(metrics(("greedy", "0-1k", GOOD), weak)), "--json")
    (hint,) = found.json["hints"]
    assert re.match(said, hint)
    assert sum(part["num_drafts"] for part in found.json["kinds"].values()) == 10_000
    again = cli("acceptance", "--from", save(found.out), "--json").json
    assert [again[key] for key in ("kinds", "contexts")] == [
        found.json[key] for key in ("kinds", "contexts")
    ]


@pytest.mark.parametrize("form", [str, without_the_plugin])
def test_drafts_that_a_grammar_cut_do_not_count_against_the_drafter(cli, save, canned, form):
    def served(rounds):
        scaled = {accepted: rounds * count for accepted, count in (GOOD | CUT).items()}
        return form(metrics(("greedy", "0-1k", GOOD), ("grammar", "0-1k", scaled)))

    (hint,) = cli("acceptance", "--from", save(served(1)), "--json").json["hints"]
    assert "82% of the drafts were cut" in hint
    assert "mean length of 2.40" in hint

    collapsed = form(
        metrics(("greedy", "0-1k", {**GOOD, 0: 50_000}), ("grammar", "0-1k", GOOD | CUT))
    )
    texts = iter([served(0), served(0), served(1), collapsed])
    canned.on_metrics = lambda state: next(texts)
    watched = cli("acceptance", "--url", canned.url, "--watch", "--interval", 0.01)
    assert "cut before they were verified" in watched.err
    assert "over the last 49000 drafts" in watched.complaint


def log_line(minute, accepted, drafted=100):
    rate = accepted / max(drafted, 1)
    return (
        f"INFO 12-30 05:{minute:02}:00 [metrics.py:1] SpecDecoding metrics: Mean acceptance "
        f"length: {1 + rate:.2f}, Accepted: {accepted} tokens, Drafted: {drafted} tokens, "
        f"Per-position acceptance rate: {rate:.3f}, Avg Draft acceptance rate: 1%\n"
    )


@pytest.mark.parametrize(
    ("later", "said"),
    [
        ([1] * 15, "It had not risen"),
        ([1] * 15 + [80], "It rose again at line 36"),
        ([70] * 15, None),
    ],
)
def test_a_log_says_when_acceptance_fell(cli, save, later, said):
    log = "".join(log_line(minute, accepted) for minute, accepted in enumerate([80] * 20 + later))
    *falls, limit = cli("acceptance", "--from", save(log), "--json").json["notes"]
    assert "fail a gate that the log passes" in limit
    fell = "Acceptance fell at line 21 (12-30 05:20:00), from a mean length of 1.80 to 1.01. "
    assert [fall.startswith(fell + said) for fall in falls] == [True] * bool(said)


def test_compare_gives_the_ratio_of_times(cli, save):
    counts = Counts(100, 100, 50, (50,))
    ours, theirs = (
        save(Report("", counts, timings=[Timing(size, pace, counts) for size in sizes]))
        for pace, sizes in ((0.03, (1, 8)), (0.04, (8, 32)))
    )
    assert (
        "takes 0.75 times as long at batch size 8."
        in cli("acceptance", "--from", ours, "--compare", theirs).out
    )


def test_the_work_grows_in_a_straight_line_with_replicas(monkeypatch):
    additions, combine = [], Counts._combine
    monkeypatch.setattr(Counts, "_combine", lambda *args: additions.append(1) or combine(*args))
    counts = Counts(100, 100, 50, (50,))
    assert not likely_causes(
        Report("", counts, replicas=dict.fromkeys(map(str, range(300)), counts))
    )
    assert len(additions) < 3 * 300


def test_categories_of_unlike_sizes_take_turns():
    order = ["aaaabcc"[place] for place in mixed("aaaabcc", 0)]
    assert [sorted(order[:3]), sorted(order[3:5]), order[5:]] == [[*"abc"], [*"ac"], [*"aa"]]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_limit_is_refused_by_name(cli, tmp_path, monkeypatch, pack):
    monkeypatch.setattr(files, "_LARGEST_TEXT", 1 << 20)
    (path := tmp_path / "huge").write_bytes(pack(b"a line\n" * 200_000))
    result = cli("acceptance", "--url", "127.0.0.1:1", "--prompts", path)
    assert (result.code, f"{path} is larger than the limit" in result.complaint) == (2, True)


def test_json_that_is_nested_too_deeply(cli):
    with pytest.raises(SystemExit, match="2"):
        cli("doctor", "--additional-config", '{"a":' * 1500 + "1" + "}" * 1500)


def test_the_drafters_tokens_and_those_looked_up_are_shown_apart(cli, save):
    by_source = {"draft_tokens": (5000, 5000), "accepted_tokens": (4000, 3000)}
    text = metrics(("greedy", "0-1k", GOOD)) + "".join(
        f'ascend_spec:{name}_total{{engine="0",source="{source}"}} {count}.0\n'
        for name, counts in by_source.items()
        for source, count in zip(("drafter", "lookup"), counts, strict=True)
    )
    assert re.search(
        r"drafter +5000 +4000 +0.80\nlookup +5000 +3000 +0.60",
        cli("acceptance", "--from", save(text)).out,
    )
    found = cli("acceptance", "--from", save(text), "--json")
    assert found.json["sources"]["lookup"] == {
        "num_draft_tokens": 5000,
        "num_accepted_tokens": 3000,
    }
    assert "hints" not in found.json
    assert (
        cli("acceptance", "--from", save(found.out), "--json").json["sources"]
        == found.json["sources"]
    )


@pytest.mark.parametrize(("drafts", "hints"), [(GOOD, 1), ({0: 200, 1: 200, 2: 100}, 0)])
def test_a_hint_names_lookup_where_the_last_draft_is_often_accepted(cli, save, drafts, hints):
    found = cli("acceptance", "--from", save(metrics(("greedy", "0-1k", drafts))), "--json").json
    said = '"num_speculative_tokens": 6 with the option "lookup_drafts": 4'
    assert [said in hint for hint in found.get("hints", ())] == [True] * hints


def test_a_rescue_does_not_hide_a_drafter_that_knows_nothing():
    counts = Counts(1000, 3000, 1800, (600, 600, 600), None, {}, 1800, 1800, requests=50)
    assert "Almost nothing" in likely_causes(Report("", counts))[0]
