"""These tests take the host's real requests, outputs and block pool, and start no engine."""

from dataclasses import replace

import pytest

from ascend_spec.policy.draft_mode import DraftMode


@pytest.fixture
def plan_with():
    from ascend_spec.hosts.planning.plan import Plan

    plan = Plan(
        requested_rule="standard",
        wanted_backend="auto",
        on_nan="fail_request",
        num_passes=3,
        extends_drafter=True,
        draft_mode=DraftMode.SAMPLED,
        backend="torch",
        backend_because="Triton is not installed",
    )
    return lambda **changes: replace(plan, **changes)
