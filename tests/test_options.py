import pytest

from ascend_spec.options import ConfigError, Options, switched_off


def schedule(given):
    return Options.parse({"draft_len_schedule": given}).draft_len_schedule


def test_a_schedule_has_inclusive_bounds_and_ends_at_zero():
    parsed = schedule({"16": 1, "4": 3})
    assert [parsed.draft_len(size) for size in (1, 4, 5, 16, 17)] == [3, 3, 1, 1, 0]
    assert parsed.ranges() == [(1, 4, 3), (5, 16, 1), (17, 17, 0)]


@pytest.mark.parametrize(
    "given",
    [
        {},
        [[4, 3]],
        "4:3",
        None,
        {"0": 1},
        {"-1": 1},
        {"a": 1},
        {"4": -1},
        {"4": 1.5},
        {"4": "3"},
        {"4": True},
        {"4": 1, "04": 2},
    ],
    ids=str,
)
def test_a_malformed_schedule(given):
    with pytest.raises(ConfigError, match="option draft_len_schedule"):
        schedule(given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("block", "must be a JSON object"),
        ({"verificaton": "block"}, "Did you mean 'verification'"),
        ({"drafter_sp": True}, 'drafter_sp must be one of "auto", "on", "off", got True'),
        ({"sharded_sampling": "on"}, "sharded_sampling must be true or false, got 'on'"),
        *(({"lookup_drafts": bad}, "a whole number from 0") for bad in (-1, 2.0, "4", True, None)),
        ({"on_nan": ["raise"]}, "on_nan must be one of"),
    ],
)
def test_an_unknown_or_ill_typed_option(given, message):
    with pytest.raises(ConfigError, match=message):
        Options.parse(given)


def test_the_off_switch(monkeypatch):
    for value, off in (("0", True), ("False", True), ("1", False), ("", False)):
        monkeypatch.setenv("ASCEND_SPEC", value)
        assert switched_off() == off
    monkeypatch.setenv("ASCEND_SPEC", "maybe")
    with pytest.raises(ConfigError, match="must be 0"):
        switched_off()
