"""Random training programs on several ranks equal one process, or else raise or warn."""

import collections
import pprint

import pytest

import random_programs
from program_runner import outcome
from roundel._compat import zip_strict

BATCH = 50  # Programs in one call of the ranks, which must end well within the hang timeout.


def check(shared_job, folder, size, seeds):
    """Returns how many programs were supported, faulty but equal, and faulty and reported."""
    programs = [random_programs.draw(seed, size) for seed in seeds]
    by_rank = shared_job(lambda: [outcome(each, folder) for each in programs], size=size)
    counts, failures = collections.Counter(), []
    for program, outcomes in zip_strict(programs, zip_strict(*by_rank)):
        if set(outcomes) == {"equal"}:
            counts["harmless" if program.fault else "supported"] += 1
        elif program.fault and set(outcomes) - {"equal", "differs"}:
            counts["reported"] += 1
        else:
            failures.append((program, outcomes))
    summary = [(program.seed, program.fault, outcomes) for program, outcomes in failures]
    assert not failures, f"{summary}\nThe first is {pprint.pformat(failures[0][0])}"
    return counts


@pytest.mark.parametrize("size", [2, 3])
def test_a_few_programs(shared_job, tmp_path, size):
    counts = check(shared_job, tmp_path, size, range(100 * size, 100 * size + 18))
    assert counts["supported"] >= 8
    assert counts["reported"] >= 2


@pytest.mark.long
@pytest.mark.parametrize("first", range(1000, 3000, BATCH))
def test_two_thousand_programs(shared_job, tmp_path, first):
    print(check(shared_job, tmp_path, 2 + (first >= 2000), range(first, first + BATCH)))
