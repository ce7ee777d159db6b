"""Run a state machine the same way every time."""

from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test


def explore(machine, *, examples, steps):
    seeded = settings(
        max_examples=examples,
        stateful_step_count=steps,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=seeded)
