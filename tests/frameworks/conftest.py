"""Fixtures that run a trainer outside the tests' own process."""

from functools import partial

import pytest

from tests.frameworks.processes import TrainerProcesses


@pytest.fixture(scope="package")
def processes():
    processes = TrainerProcesses()
    yield processes
    processes.close()


# Two ranks come first, so that both processes import the trainer at the same time.
@pytest.fixture(params=["two ranks", "alone"])
def run_check(request, processes):
    """A function that calls a check with its arguments, on two ranks or in one process."""
    if request.param == "alone":
        return processes.run_alone
    return partial(processes.run_on_ranks, 2)
