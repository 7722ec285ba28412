import types

import jax
import psutil
import pytest

import natgrad_jax as ng
from natgrad_jax._core import memory


@pytest.fixture(autouse=True)
def _restore_limit():
    limit = ng.get_memory_limit()
    yield
    ng.set_memory_limit(limit)


def test_configured_limit_decides_whether_a_call_raises():
    ng.set_memory_limit(2**20)
    with pytest.raises(ValueError, match=r"30\.5 MiB .* limit of 1\.0 MiB .*set_memory_limit"):
        ng.Finite.saturated(1000)
    ng.set_memory_limit(2**25)
    assert ng.Finite.saturated(1000).dim == 999


@pytest.mark.parametrize("byte_count", [0, -1, float("nan"), "8GiB"])
def test_invalid_limit_raises(byte_count):
    with pytest.raises(ValueError, match=f"byte_count .* got {byte_count!r}"):
        ng.set_memory_limit(byte_count)


@pytest.mark.parametrize(
    ("stats", "expected"), [({"bytes_limit": 2**36}, 2**36), (None, 3 * 2**30)]
)
def test_default_limit_follows_the_device(stats, expected, monkeypatch):
    device = types.SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    monkeypatch.setattr(memory, "read_host_memory", lambda: 2**32)
    ng.set_memory_limit(None)
    memory.require_memory(expected, "A job", "")
    with pytest.raises(ValueError, match="A job needs"):
        memory.require_memory(expected + 1, "A job", "")


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("0::/outside/the/container", {"memory.max": "6000"}, 6000),
        ("3:cpu:/b\n2:memory:/a", {"memory/a/memory.limit_in_bytes": "7000"}, 7000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
    ids=["v2-ancestor", "v2-container", "v1", "unlimited"],
)
def test_host_memory_is_the_smallest_cgroup_limit(membership, limits, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.read_host_memory(tmp_path) == expected
