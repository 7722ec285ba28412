"""A checkpoint file: one `.npz` with no pickle, which is replaced atomically.

docs/checkpoints.md lists its entries. While a search runs, its history is appended to a journal
beside the file, so that the cost of a save does not grow. Closing the file moves the rows into it.
"""

import contextlib
import hashlib
import json
import os
import stat
import threading
import warnings
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from natgrad_jax._core.keys import Seed
from natgrad_jax._core.packing import pack_tree
from natgrad_jax.search.callbacks import Callback, Segment
from natgrad_jax.search.checkpoint import migration
from natgrad_jax.search.checkpoint.format import FORMAT, unflatten_state
from natgrad_jax.search.checkpoint.lock import WriterLock
from natgrad_jax.search.checkpoint.packed import PackedState, get_state_template
from natgrad_jax.search.checkpoint.problem import describe_problem, find_difference
from natgrad_jax.search.config import SearchConfig
from natgrad_jax.search.result import History

DAMAGED = "is damaged, or is not a checkpoint"

_write_mutex = threading.Lock()  # the threads of a process share the name of the temporary file


def resolve_path(path: Any) -> Path | None:
    """The absolute path without `~` and symbolic links. Call it before f, which may `chdir`."""
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be a path, got {path!r}")
    return None if path is None else Path(path).expanduser().resolve()


class Checkpoint(Callback):
    """The file of one problem. The limits of the search may change between calls."""

    def __init__(self, path: Any, config: SearchConfig, seed: Seed, args: tuple) -> None:
        self.path: Path = path  # from `resolve_path`
        if self.path.is_dir() or not os.access(self.path.parent, os.W_OK):
            raise ValueError(f"checkpoint must be a file in a writable directory, got {path}")
        self._journal_path = self.path.with_name(f"{self.path.name}.history")
        self._lock, self._is_verified = WriterLock(self.path, config.mesh), False
        self._config, self._seed, self._args = config, seed, args
        self._problem = describe_problem(config, seed, args)
        real, n = config.layout.dtype, config.layout.size
        self._row_dtype = np.dtype(
            [("nit", "i4"), ("nfev", "i4"), ("fun", real), ("mean", real, n), ("scale", real, n)]
        )
        self._rows, self._new_rows = bytearray(), bytearray()  # saved, and not yet saved
        self._journal_size = self._journal_crc = 0  # of the rows that are in the journal
        self._arrays: dict[str, np.ndarray] = {}  # of the last state that was saved

    def load(self) -> tuple[PackedState | None, History | None]:
        """The saved state and its history, or None if the file does not exist."""
        self._lock.acquire()
        if not self.path.exists():
            return None, None
        with open(self.path, "rb") as file:
            try:
                entries = dict(np.lib.npyio.NpzFile(file))
                version = int(entries.pop("format"))
            except Exception as error:  # damage can raise in any layer of the zip and npy readers
                raise self.make_error(DAMAGED) from error
        if version > FORMAT:
            raise self.make_error(f"has format {version}: upgrade natgrad_jax to read it")
        compute_checksum = _compute_checksum if version == FORMAT else migration.compute_digest
        if str(entries.pop("checksum", None)) != compute_checksum(entries):
            raise self.make_error(DAMAGED)
        if version == FORMAT:
            header = json.loads(str(entries.pop("header")))
            difference = find_difference(header["problem"], self._problem)
        else:
            header = {}
            difference = migration.find_difference(entries, self._config, self._seed, self._args)
            entries = migration.migrate_entries(entries)
        if difference:
            raise self.make_error(f"is from a problem with another {difference}")
        columns = [entries.pop(f"history.{name}", None) for name in History._fields]
        try:
            unflatten_state(entries, get_state_template(self._config))
        except ValueError as error:
            raise self.make_error(f"does not match: {error}") from None
        self._rows = bytearray(b"" if columns[0] is None else self._encode_rows(columns))
        if "journal" in header:
            self._rows += self._read_journal(**header["journal"])
        self._journal_size, self._journal_crc, self._is_verified = 0, 0, True
        return PackedState(arrays=pack_tree(entries)), self._decode_rows()

    def update(self, segment: Segment) -> None:
        if segment.rows is not None:
            self._new_rows += self._encode_rows(segment.rows)
        self.save(jax.device_get(segment.state).to_arrays())

    def save(self, arrays: dict[str, Any]) -> None:
        is_writer = self._lock.acquire()
        if not self._is_verified and not self._lock.is_shared:
            self.load()  # so as not to overwrite the file of another problem, or a history
        if not is_writer:
            self._new_rows.clear()
            return
        self._arrays, self._is_verified = jax.device_get(arrays), True
        self._rows += self._new_rows
        if self._new_rows or self._journal_size:
            self._new_rows.clear()
            self._write_with_journal()
        else:
            self._write_with_history()

    def close(self) -> None:
        try:
            if self._journal_size:
                self._write_with_history()
        finally:
            self._lock.release()

    def make_error(self, cause: str) -> ValueError:
        self._lock.release()
        return ValueError(
            f"checkpoint {self.path} {cause}. The file is unchanged: move it, or pass another path."
        )

    def _write_with_journal(self) -> None:
        new_rows = self._rows[self._journal_size :]
        self._journal_path.touch()
        with open(self._journal_path, "r+b") as file:
            self._copy_mode(self._journal_path, stat.S_IWUSR)
            file.seek(self._journal_size)
            file.write(new_rows)
            file.flush()
            os.fsync(file.fileno())
        self._journal_crc = zlib.crc32(new_rows, self._journal_crc)
        self._journal_size += len(new_rows)
        self._write({"journal": {"size": self._journal_size, "crc32": self._journal_crc}}, {})

    def _write_with_history(self) -> None:
        columns = {} if (history := self._decode_rows()) is None else history._asdict()
        self._write({}, {f"history.{name}": column for name, column in columns.items()})
        self._journal_size = self._journal_crc = 0
        if columns:
            self._journal_path.unlink(missing_ok=True)

    def _write(self, header: dict, entries: dict) -> None:
        entries = entries | self._arrays
        entries["header"] = np.array(json.dumps({"problem": self._problem} | header))
        temporary_path = self.path.with_name(f".{self.path.name}.partial")
        with _write_mutex:
            temporary_path.unlink(missing_ok=True)  # a killed process may have left it read-only
            with open(temporary_path, "wb") as file:
                self._copy_mode(temporary_path)
                np.savez(file, format=FORMAT, checksum=_compute_checksum(entries), **entries)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, self.path)

    def _copy_mode(self, target: Path, added_bits: int = 0) -> None:
        with contextlib.suppress(OSError):  # there is no file yet, or the file system has no modes
            target.chmod(stat.S_IMODE(self.path.stat().st_mode) | added_bits)

    def _read_journal(self, size: int, crc32: int) -> bytes:
        rows = self._journal_path.read_bytes()[:size] if self._journal_path.exists() else b""
        if zlib.crc32(rows) == crc32:
            return rows
        message = (
            f"{self._journal_path} is missing or damaged: the search resumes without those rows"
        )
        warnings.warn(message, stacklevel=4)
        return b""

    def _encode_rows(self, columns: Any) -> bytes:
        return np.rec.fromarrays(list(map(np.asarray, columns)), self._row_dtype).tobytes()

    def _decode_rows(self) -> History | None:
        rows = np.frombuffer(bytes(self._rows), self._row_dtype)
        return History(*(rows[name].copy() for name in History._fields)) if len(rows) else None  # type: ignore[arg-type]


def _compute_checksum(entries: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for key, array in sorted(entries.items()):
        digest.update(f"{key}{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
