import itertools
import os
import pickle
import re
import shutil
import stat
import subprocess
import sys

import jax
import numpy as np
import pytest

import natgrad_jax as ng
from benchmarks.hosts import run_hosts
from natgrad_jax.search.checkpoint.format import FORMAT
from tests.problems import (
    assert_identical,
    sphere,
)
from tests.search.helpers import (
    CountingSphere,
    minimize_briefly,
)

pytestmark = [pytest.mark.float64, pytest.mark.unoptimized]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def test_run_resumes_after_exception_without_repeating_evaluations(path):
    with pytest.raises(RuntimeError):
        minimize_briefly(
            ng.external(CountingSphere(failing_call=105)), checkpoint=path, history=True
        )
    repaired = CountingSphere()
    resumed = minimize_briefly(ng.external(repaired), checkpoint=path, history=True)
    assert_identical(resumed, minimize_briefly(ng.external(sphere), history=True))
    assert_identical(resumed, minimize_briefly(ng.external(repaired), checkpoint=path))
    # Each resumption evaluates the best point again.
    assert repaired.call_count == 96 + 2 and os.listdir(path.parent) == [path.name]


# It stops in its eighth save, after the journal has grown and before the file is replaced.
INTERRUPTED_RUN_SCRIPT = """
import os, sys, jax, numpy as np, natgrad_jax as ng
jax.config.update("jax_disable_most_optimizations", True)
replace, saves = os.replace, []
def block_during_eighth_save(source, target):
    saves.append(target)
    if len(saves) == 8:
        os.truncate(source, 100)
        print("blocked", flush=True)
        sys.stdin.read()
    replace(source, target)
os.replace = block_during_eighth_save
f = ng.external(lambda x: float((x**2).sum()))
method = ng.cma(popsize=10)
ng.minimize(f, np.ones(4), 1, method=method, steps=20, history=True, checkpoint=sys.argv[1])
"""


def test_second_process_raises_and_run_killed_during_save_resumes_bitwise(path):
    command, f = [sys.executable, "-c", INTERRUPTED_RUN_SCRIPT, path], CountingSphere()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"blocked"
            with pytest.raises(RuntimeError, match="in use by another process"):
                minimize_briefly(ng.external(f), checkpoint=path)
            with pytest.raises(RuntimeError, match="in use by another process"):
                ng.Search(np.ones(4), 1, method=ng.cma(popsize=10), checkpoint=path).init(0)
        finally:
            process.kill()
    assert f.call_count == 0 and path.with_name("run.npz.history").exists()
    resumed = minimize_briefly(ng.external(f), checkpoint=path, history=True)
    assert_identical(resumed, minimize_briefly(ng.external(sphere), history=True))
    # Resuming may evaluate the saved best point once more.
    assert f.call_count in (140, 141) and os.listdir(path.parent) == [path.name]


def test_bytes_written_by_save_do_not_grow_with_history(path, monkeypatch):
    file_sizes, journal_writes, fsync = [], [], os.fsync

    def record_size(descriptor):
        status = os.fstat(descriptor)
        journal = path.with_name("run.npz.history")
        if journal.exists() and os.path.samestat(status, journal.stat()):
            # Bytes that are appended once leave this marker in place.
            journal_writes.append((status.st_size, journal.read_bytes()[:1]))
            with journal.open("r+b") as file:
                file.write(b"!")
        else:
            file_sizes.append(status.st_size)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_size)
    result = minimize_briefly(ng.external(sphere), steps=60, history=True, checkpoint=path)
    journal_sizes, first_bytes = zip(*journal_writes, strict=True)
    assert len(set(np.diff(journal_sizes))) == 1 and set(first_bytes[1:]) == {b"!"}
    assert len(file_sizes) > 60 and np.ptp(file_sizes[1:-1]) < 64  # digits in the header
    with np.load(path) as file:
        np.testing.assert_array_equal(file["history.fun"], result.history.fun)


@pytest.mark.parametrize("journal_size", [None, 10], ids=["missing", "truncated"])
def test_run_resumes_with_warning_if_journal_is_lost(path, journal_size):
    copy, call_count = path.with_name("copy.npz"), itertools.count()

    def copy_in_sixth_generation(x):
        if next(call_count) == 55:
            shutil.copy(path, copy)
            if journal_size:
                rows = path.with_name("run.npz.history").read_bytes()
                copy.with_name("copy.npz.history").write_bytes(rows[:journal_size])
        return float(sphere(x))

    whole = minimize_briefly(ng.external(copy_in_sixth_generation), history=True, checkpoint=path)
    with pytest.warns(UserWarning, match="missing or damaged"):
        resumed = minimize_briefly(ng.external(sphere), history=True, checkpoint=copy)
    assert resumed.fun == whole.fun and resumed.history.nit.tolist() == list(range(6, 21))


def test_search_keeps_history_of_file(path):
    result = minimize_briefly(ng.external(sphere), history=True, checkpoint=path)
    for get_state in (lambda search: result.state, lambda search: search.init(0)):
        search = ng.Search(np.ones(4), 1, method=ng.cma(popsize=10), checkpoint=path)
        state = get_state(search)
        search.tell(state, (search.ask(state) ** 2).sum(axis=1))
        with np.load(path) as file:
            np.testing.assert_array_equal(file["history.mean"], result.history.mean)
            generation = file["generation"]
    assert generation == 22


def test_search_does_not_overwrite_file_of_another_problem(path):
    minimize_briefly(ng.external(sphere), steps=1, checkpoint=path)
    saved, state = path.read_bytes(), ng.Search(np.ones(4), 1).init(0)
    search = ng.Search(np.ones(4), 1, checkpoint=path)
    with pytest.raises(ValueError, match=r"another method\.popsize"):
        search.tell(state, np.arange(search.popsize))
    assert path.read_bytes() == saved


def test_search_with_checkpoint_can_be_pickled(path):
    search = ng.Search(np.ones(4), 1, checkpoint=path)
    search, state = pickle.loads(pickle.dumps((search, search.init(0))))
    search.tell(state, np.arange(search.popsize))
    assert read_generation(path) == 1


def read_generation(path):
    with np.load(path) as file:
        return file["generation"]


def test_relative_path_is_resolved_before_f_changes_directory(path, monkeypatch):
    other_directory = path.with_name("other")
    other_directory.mkdir()

    def change_directory(x):
        os.chdir(other_directory)
        return sphere(x)

    for f in (ng.external(change_directory), change_directory):
        monkeypatch.chdir(path.parent)
        minimize_briefly(f, checkpoint=path.name, history=True)
        assert read_generation(path) == 20 and not os.listdir(other_directory)
        path.unlink()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_link_in_home_directory_and_file_mode_are_kept(path, mode, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    link = path.with_name("link.npz")
    link.symlink_to(path)
    minimize_briefly(ng.external(sphere), steps=1, checkpoint="~/link.npz", history=True)
    path.chmod(mode)
    minimize_briefly(ng.external(sphere), checkpoint="~/link.npz")
    assert link.is_symlink() and read_generation(path) == 20
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.skipif(sys.platform != "linux", reason="pins each process to a core")
def test_hosts_of_one_mesh_share_checkpoint(path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    outputs = run_hosts(2, "--checkpoint", str(path))  # each host runs, and then resumes
    first, second = (re.search("parameters: (.*)", output)[1] for output in outputs)
    assert first == second and os.listdir(path.parent) == [path.name]
    with np.load(path) as file:
        assert file["generation"] == 35
        np.testing.assert_array_equal(file["incumbent.x"], np.array(first.split(), np.float32))


def test_compiled_run_resumes_with_more_steps_and_same_objective_only(path):
    minimize_briefly(sphere, steps=7, checkpoint=str(path))
    assert_identical(minimize_briefly(sphere, checkpoint=path), minimize_briefly(sphere))
    with pytest.raises(ValueError, match="another f"):
        minimize_briefly(lambda x: sphere(x - 1), checkpoint=path)


def test_search_saves_every_generation(path):
    def ask_after_generations(generation_count, **options):
        search = ng.Search(np.ones(4), 1, **options)
        state = search.init(0)
        for _ in range(generation_count):
            state = search.tell(state, (search.ask(state) ** 2).sum(axis=1))
        return search.ask(state)

    ask_after_generations(3, checkpoint=path)
    assert_identical(ask_after_generations(2, checkpoint=path), ask_after_generations(5))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"key": 1}, "key: the file has 0, and this call has 1"),
        ({"method": ng.cma(popsize=12)}, "method.popsize: the file has 10, and this call has 12"),
        ({"method": ng.cma(popsize=10, mean_rate=0.5)}, "method.mean_rate: .* None, .* 0.5"),
        ({"bounds": (-9, 9)}, "bounds"),
        ({"args": (1.0,)}, "args"),
    ],
)
def test_checkpoint_of_another_problem_raises_and_is_preserved(path, change, cause):
    minimize_briefly(ng.external(sphere), checkpoint=path, steps=1)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=f"checkpoint.*another.*{cause}"):
        minimize_briefly(ng.external(sphere), checkpoint=path, **change)
    assert path.read_bytes() == saved


def test_corrupt_checkpoint_raises_or_loads_intact(path):
    expected = minimize_briefly(ng.external(sphere), checkpoint=path, steps=1, history=True)
    saved, error_count = path.read_bytes(), 0
    bit_flipped_files = [
        saved[:i] + bytes([saved[i] ^ 0x55]) + saved[i + 1 :] for i in range(0, len(saved), 53)
    ]
    for corrupt in [b"", b"some notes", saved[:-30], saved[: len(saved) // 2], *bit_flipped_files]:
        path.write_bytes(corrupt)
        try:
            assert_identical(
                minimize_briefly(ng.external(sphere), checkpoint=path, steps=1, history=True),
                expected,
            )
        except ValueError as error:
            assert "damaged" in str(error) and path.read_bytes() == corrupt
            error_count += 1
    assert error_count > len(bit_flipped_files) / 2


def test_newer_format_raises_with_upgrade_message(path):
    np.savez(path, format=FORMAT + 1)
    with pytest.raises(ValueError, match="upgrade"):
        minimize_briefly(ng.external(sphere), checkpoint=path)


def test_invalid_checkpoint_path_raises_before_evaluation(path):
    f = CountingSphere()
    for invalid_path in (path / "nowhere.npz", path.parent, 3):
        with pytest.raises((TypeError, ValueError), match="checkpoint"):
            minimize_briefly(ng.external(f), checkpoint=invalid_path)
    with pytest.raises(TypeError, match="checkpoint"):
        jax.jit(lambda: minimize_briefly(sphere, checkpoint=path))()
    assert f.call_count == 0
