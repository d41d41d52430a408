"""A short version of the fault benchmark."""

import sys

import numpy as np
import pytest

from benchmarks.faults import Job


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark is written for Linux")
@pytest.mark.parametrize(("ranks", "moments"), [(1, ["checkpoint"]), (2, ["step"])])
def test_a_killed_job_ends_with_the_undisturbed_bytes(tmp_path, ranks, moments):
    job = Job(tmp_path, ranks, nodes=1500)
    for moment in moments:
        assert job.survives(moment, np.random.default_rng(3)), moment
