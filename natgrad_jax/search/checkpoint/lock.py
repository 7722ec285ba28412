"""The choice of the one process that writes a checkpoint."""

__lazy_modules__ = ["filelock", "jax.experimental.multihost_utils"]

import contextlib
import os
import weakref
import zlib
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.experimental.multihost_utils
import numpy as np


class WriterLock:
    """An operating-system lock, which a killed process releases. One process may hold it twice."""

    def __init__(self, path: Path, mesh: Any) -> None:
        self._path = path
        self.is_shared = mesh is not None and mesh.is_multi_process
        self._is_reader = (
            self.is_shared and mesh.devices.flat[0].process_index != jax.process_index()
        )
        self._finalizer: weakref.finalize | None = None
        if self.is_shared and mesh.size == jax.device_count():
            _require_shared_file(path)

    def __reduce__(self) -> tuple:
        return WriterLock, (self._path, None)

    def acquire(self) -> bool:
        """Whether this process is the writer. Raise if an unrelated process is."""
        if self._finalizer is None and not self._is_reader:
            lock_path = self._path.with_name(f".{self._path.name}.lock")
            lock = filelock.FileLock(lock_path, thread_local=False, is_singleton=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                # Without a common mesh, the processes of `jax.distributed` may run one search each.
                self._is_reader = jax.process_count() > 1 and not self.is_shared
                if not self._is_reader:
                    raise RuntimeError(
                        f"checkpoint {self._path} is in use by another process. Wait until that "
                        "process ends, or pass another path."
                    ) from None
            else:
                self._finalizer = weakref.finalize(self, _release_lock, lock, os.getpid())
        return not self._is_reader

    def release(self) -> None:
        if self._finalizer is not None:
            self._finalizer()
        self._finalizer = None


def _release_lock(lock: Any, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child
        return
    if lock.lock_counter == 1:
        # `filelock` tries again if the file that it locked has been unlinked.
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
    lock.release()


def _require_shared_file(path: Path) -> None:
    """Hosts that resumed from different states would deadlock."""
    jax.experimental.multihost_utils.sync_global_devices("checkpoint")  # earlier saves have ended
    checksum = np.uint32(zlib.crc32(path.read_bytes()) if path.exists() else 0)
    if len(set(jax.experimental.multihost_utils.process_allgather(checksum).tolist())) > 1:
        raise ValueError(
            f"checkpoint {path} differs between the hosts of the mesh. Pass a path on a shared "
            "file system, or copy the first host's file to the others."
        )
