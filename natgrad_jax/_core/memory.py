"""The memory limit, which is checked before a large allocation."""

import contextlib
import functools
import os
from pathlib import Path

import jax

from natgrad_jax._core.validation import require_positive

GIB = 2**30
HOST_MEMORY_FRACTION = 0.75  # the same fraction as JAX reserves on a GPU
FALLBACK_HOST_MEMORY = 8 * GIB  # for an operating system without `sysconf`
# Detecting the limit initializes JAX's back end, so smaller jobs skip it.
MIN_CHECKED_BYTE_COUNT = 2**26

_configured_limit: float | None = None


def set_memory_limit(byte_count: float | None) -> None:
    """Set the memory that one call may need, in bytes, for this process.

    A call whose estimated memory exceeds the limit raises `ValueError` before it allocates.

    Args:
        byte_count: The limit, or None for the default: the memory that JAX may use on the default
            accelerator or, on a CPU, 75% of the smaller of physical memory and the cgroup's limit.
    """
    global _configured_limit
    if byte_count is not None:
        require_positive("byte_count", byte_count)
    _configured_limit = None if byte_count is None else float(byte_count)


def get_memory_limit() -> int:
    """The current memory limit in bytes. See `set_memory_limit`."""
    if _configured_limit is not None:
        return int(_configured_limit)
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    device_limit = (device.memory_stats() or {}).get("bytes_limit")
    return device_limit or int(HOST_MEMORY_FRACTION * read_host_memory())


def require_memory(byte_count: float, description: str, remedy: str) -> None:
    """Raise `ValueError` if a job of `byte_count` bytes exceeds the limit."""
    if _configured_limit is None and byte_count < MIN_CHECKED_BYTE_COUNT:
        return
    if byte_count > (limit := get_memory_limit()):
        raise ValueError(
            f"{description} needs about {_format_size(byte_count)} of memory, which exceeds the "
            f"limit of {_format_size(limit)} (see set_memory_limit). {remedy}"
        )


@functools.cache
def read_host_memory(root_directory: Path = Path("/")) -> int:
    """The smallest of physical memory and the limits of this process's cgroups, in bytes."""
    if not hasattr(os, "sysconf"):
        return FALLBACK_HOST_MEMORY
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _list_cgroup_limit_files(root_directory):
        with contextlib.suppress(OSError, ValueError):  # the file is absent, or holds "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _list_cgroup_limit_files(root_directory: Path) -> list[Path]:
    """The memory limit files of this process's cgroup and its ancestors, for cgroup v2 and v1."""
    mount, paths = root_directory / "sys/fs/cgroup", []
    with contextlib.suppress(OSError):
        for line in (root_directory / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                if not controllers:
                    paths.append(mount / ancestor / "memory.max")
                elif "memory" in controllers.split(","):
                    paths.append(mount / "memory" / ancestor / "memory.limit_in_bytes")
    return paths


def _format_size(byte_count: float) -> str:
    unit, name = (GIB, "GiB") if byte_count >= GIB else (2**20, "MiB")
    return f"{byte_count / unit:,.1f} {name}"
