"""The header of a checkpoint distinguishes problems, and recognizes a rebuilt one."""

import argparse
import dataclasses
import enum
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad_jax as ng
from natgrad_jax.search.arguments import SearchOptions, make_config
from natgrad_jax.search.checkpoint.problem import describe_problem, find_difference

pytestmark = pytest.mark.unoptimized

Mode = enum.Enum("Mode", "FAST EXACT")


@dataclasses.dataclass
class Settings:
    value: Any
    call_count: int = dataclasses.field(default=0, compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class StaticSettings:
    value: str = dataclasses.field(metadata={"static": True})


def make_header(args=(), method=None):
    config = make_config(SearchOptions(np.ones(3), None, method or ng.cma()))
    text = json.dumps(describe_problem(config, np.zeros(2, np.uint32), args), allow_nan=False)
    return json.loads(text)


def make_normal_family(variance):
    return ng.ExponentialFamily(
        lambda x: x,
        lambda theta: variance * jnp.sum(theta**2) / 2,
        lambda key, theta, shape: (
            variance * theta + variance**0.5 * jax.random.normal(key, (*shape, 3))
        ),
    )


@pytest.mark.parametrize(
    ("make_argument", "expected"),
    [
        (lambda i: Settings(i), "args[0].value: the file has 0, and this call has 1"),
        (lambda i: {"a": [Settings(Path(f"{i}.csv"))]}, "args[0].a[0].value: the file has '0.csv'"),
        (lambda i: StaticSettings("ab"[i]), "args[0].value: the file has 'a'"),
        (lambda i: argparse.Namespace(mode=list(Mode)[i]), "args[0].mode: the file has 'FAST'"),
        (lambda i: {"ab"[i]: 1.0}, "args[0]: the file has {'a': 1.0}"),
        (lambda i: {"b", "a", i}, "args[0]: the file has [0, 'a', 'b']"),
        (lambda i: np.array([np.nan, i]), "args[0]: the file has ['nan', 0.0]"),
        (lambda i: np.arange(100.0) + i, "args: the file has ['sha256:"),
        (lambda i: [*range(10_000), i], "args: the file has ['sha256:"),
        (lambda i: jax.random.key(i), "args[0]: the file has [0.0, 0.0]"),
    ],
)
def test_changed_argument_is_named_with_both_values(make_argument, expected):
    saved, same, changed = (make_header((make_argument(i),)) for i in (0, 0, 1))
    assert find_difference(saved, same) is None
    assert find_difference(saved, changed).startswith(expected)


def test_fields_that_are_not_compared_and_cycles_are_ignored():
    first, second = Settings([], call_count=0), Settings([], call_count=9)
    for settings in (first, second):
        settings.value.append(settings)
    assert find_difference(make_header((first,)), make_header((second,))) is None


@pytest.mark.parametrize(
    ("make_method", "name"),
    [
        (lambda i: ng.sr(ng.Gaussian(3, [(i, 2)])), "method.family.edges"),
        (lambda i: ng.sr(ng.Binary(3, [(i, 2)])), "method.family.interactions"),
        (lambda i: ng.sr(make_normal_family(1 + i / 100)), "method.family.samples"),
        (
            lambda i: ng.cma(mean_rate=optax.piecewise_constant_schedule(1.0, {500 + i: 0.5})),
            "method.mean_rate.samples",
        ),
    ],
)
def test_changed_family_or_schedule_is_named(make_method, name):
    saved, same, changed = (make_header(method=make_method(i)) for i in (0, 0, 1))
    assert find_difference(saved, same) is None
    assert find_difference(saved, changed).startswith(name)
