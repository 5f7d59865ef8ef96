from ascend_spec.hosts import log


def test_the_log_leaves_out_a_flood_and_says_so(monkeypatch):
    lines, now = [], 0
    monkeypatch.setattr(log.time, "monotonic", lambda: now)
    limited = log.RateLimit(lambda form, *args: lines.append(form % args), per_minute=2)
    for now in (0, 1, 2, 59, 61):
        limited(f"At {now}.")
    assert lines == ["At 0.", "At 1.", "At 61. 2 such messages were left out."]
