import sys

import numpy as np
import pytest

from benchmarks.hosts import LOOPBACK, run_hosts


@pytest.mark.skipif(sys.platform != "linux", reason="pins each process to a core")
def test_two_processes_match_one_and_use_only_loopback(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    first, second, single_process = (
        dict(line.split(": ", 1) for line in output.splitlines() if ": " in line)
        for output in run_hosts(2) + run_hosts(1)
    )
    assert [host["devices"] for host in (first, second, single_process)] == ["2", "2", "1"]
    assert first["parameters"] == second["parameters"]
    distributed_x, single_process_x = (
        np.array(host["parameters"].split(), float) for host in (first, single_process)
    )
    np.testing.assert_allclose(distributed_x, single_process_x, atol=1e-4)
    assert first["addresses"] == second["addresses"] == LOOPBACK
