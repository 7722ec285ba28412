"""Timing functions, and the writer of the tables in docs/benchmarks.md."""

import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

DOCS_PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def wall_time(run: Callable[[], Any]) -> float:
    """Seconds for one call, waiting for its result."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def best_time(run: Callable[[], Any], repeats: int = 3) -> float:
    """The minimum wall time of `repeats` calls, after a warm-up call that compiles."""
    wall_time(run)
    return min(wall_time(run) for _ in range(repeats))


def describe_hardware() -> str:
    device = jax.devices()[0]
    cpu = f"{os.cpu_count()} {platform.machine()} CPU cores"
    return f"{cpu if device.platform == 'cpu' else device.device_kind}, jax {jax.__version__}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in cells)


def write_table(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, and put it between `<!-- name -->` and `<!-- /name -->` on the page."""
    table = format_table(header, rows)
    print(table, end="\n\n", flush=True)
    module = Path(sys.argv[0]).stem
    command = " ".join([f"python -m benchmarks.{module}", *sys.argv[1:]])
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = f"{opening}\n{table}\n\n`{command}`, on {describe_hardware()}.\n{closing}"
    page, match_count = re.subn(
        f"{opening}.*{closing}", lambda _: block, DOCS_PAGE.read_text(), flags=re.S
    )
    if not match_count:
        raise LookupError(f"{DOCS_PAGE.name} has no markers {opening} and {closing}")
    DOCS_PAGE.write_text(page)
