import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import natgrad_jax as ng
from natgrad_jax import plot, toric
from tests.compilation import record_compilations

pytestmark = pytest.mark.unoptimized

TOY = np.array([[0, 0], [0, 1], [1, 0], [2, 1]])
BOX = (-1, 1), (-2, 2)


@pytest.fixture(autouse=True)
def _close_figures():
    plt.close("all")
    yield
    plt.close("all")


def make_history(fun):
    fun = np.array(fun, float)
    nit = np.broadcast_to(np.arange(1, fun.shape[-1] + 1), fun.shape)
    scale = np.abs(fun)[..., None] * [1, 2, 3]
    return ng.History(nit, 10 * nit, fun, np.zeros_like(scale), scale)


def to_barycentric(points):
    corners = plot.simplex_corners(points.shape[1] + 1)
    rest = np.linalg.solve(corners[1:].T, points.T)
    return np.vstack([1 - rest.sum(axis=0), rest])


@pytest.mark.parametrize(
    "draw",
    [
        lambda **options: plot.convergence(make_history([3, 2]), lw=2, **options),
        lambda **options: plot.scales(make_history([3, 2]), lw=2, **options),
        lambda **options: plot.ellipses([0, 0], [1, 1], c="red", **options),
        lambda **options: plot.contours(jnp.sum, *BOX, cmap="viridis", **options),
        lambda **options: plot.vector_field(jnp.zeros_like, *BOX, **options),
        lambda **options: plot.flows([[0, 0], [1, 1]], ms=2, **options),
        lambda **options: plot.critical_points(toric.critical_points([0, 2, 1, 5], TOY), **options),
        lambda **options: plot.polytope(TOY, labels="abcd", c="red", **options),
        lambda **options: plot.surface([0, 1, 2], **options),
        lambda **options: plot.rulings(toric.ruled_chart(TOY), -0.5, statistics=TOY, **options),
    ],
)
def test_plot_draws_on_the_given_axes_and_returns_them(draw):
    figure, ax = plt.subplots()
    assert draw(ax=ax) is ax and plt.get_fignums() == [figure.number]
    assert ax.lines or ax.collections
    figure.draw_without_rendering()


@pytest.mark.float64
def test_plots_of_a_run_match_its_history():
    result = ng.minimize(lambda x: x @ x, jnp.ones(3), steps=20, history=True)
    (line,) = plot.convergence(result).lines
    assert_allclose(line.get_xydata()[-1], [result.nfev, result.fun])
    assert_allclose(
        [line.get_ydata() for line in plot.scales(result).lines], result.history.scale.T
    )


@pytest.mark.float64
def test_batch_has_a_line_for_each_run_and_one_label():
    batch = make_history([[np.inf, 4, 0], [9, 3, 1]])
    ax = plot.convergence(batch, label="runs")
    assert_allclose([line.get_ydata() for line in ax.lines], [[np.nan, 4, 0], [9, 3, 1]])
    assert ax.get_yscale() == "log" and ax.get_legend_handles_labels()[1] == ["runs"]
    assert_allclose(plot.scales(batch).lines[4].get_xydata(), [[10, 18], [20, 6], [30, 2]])


def test_negative_values_are_never_hidden_by_a_logarithmic_scale():
    ax = plot.convergence(make_history([1, -2]))
    assert plot.convergence(make_history([3, 2]), ax=ax).get_yscale() == "linear"
    ax = plot.convergence(make_history([-5, -3]), optimum=-2)
    assert ax.get_yscale() == "log" and ax.lines[0].get_ydata().tolist() == [3, 1]


@pytest.mark.float64
def test_ellipse_is_a_level_line_of_the_marginal_density():
    cov, mean = np.array([[2, 0.3, -1], [0.3, 1, 0], [-1, 0, 3]]), np.array([1, 2, 3])
    ax = plot.ellipses([mean, mean * np.nan], [cov, cov], coordinates=(2, 0), radius=2)
    _, outline = ax.lines
    offsets = outline.get_xydata() - mean[[2, 0]]
    assert_allclose((offsets @ np.linalg.inv([[3, -1], [-1, 2]]) * offsets).sum(axis=1), 4)


def test_contours_follow_the_levels():
    ax = plot.contours(lambda x: x[0] ** 2 + (x[1] / 2) ** 2, *BOX, levels=[0.25])
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert_allclose(x**2 + (y / 2) ** 2, 0.25, atol=1e-3)


@pytest.mark.float64
@pytest.mark.parametrize("normalize", [True, False])
def test_arrows_point_along_the_field_and_only_where_it_exists(normalize):
    def field(x):
        return jnp.where(x[0] >= 0, jnp.stack([x[1], -x[0]]), jnp.nan)

    (arrows,) = plot.vector_field(field, *BOX, resolution=5, normalize=normalize).collections
    drawn, expected = np.column_stack([arrows.U, arrows.V]), jax.vmap(field)(arrows.XY)
    assert arrows.N == 14  # the right half, less the zero at the origin
    factors = np.linalg.norm(drawn, axis=1) / np.linalg.norm(expected, axis=1)
    assert_allclose(drawn, factors[:, None] * expected)
    assert (np.ptp(factors) > 1e-9) == normalize


@pytest.mark.float64
def test_flows_take_a_batch_from_flow():
    points = np.arange(12.0).reshape(2, 3, 2)
    ax = plot.flows(ng.Flow(points, *[None] * 4))
    assert_allclose([line.get_xydata() for line in ax.lines], points)


def test_cube_has_twelve_edges_and_no_diagonals():
    *edges, dots = (np.array(line.get_data_3d()) for line in plot.polytope(ng.Binary(3)).lines)
    assert [np.abs(np.diff(edge)).sum() for edge in edges] == [2] * 12 and dots.shape == (3, 8)


@pytest.mark.float64
def test_surface_satisfies_the_invariant_and_covers_the_polytope(monkeypatch):
    ax, drawn = plt.figure().add_subplot(projection="3d"), {}
    monkeypatch.setattr(ax, "plot_trisurf", lambda *xyz, **style: drawn.update(style, xyz=xyz))
    plot.surface(TOY, ax=ax)
    p = to_barycentric(np.transpose(drawn["xyz"]))
    assert_allclose(p[0] ** 2 * p[3], p[1] * p[2] ** 2, atol=1e-12)
    corners = (p.T @ TOY)[drawn["triangles"]]
    assert_allclose(np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1])).sum() / 2, 1.5)


@pytest.mark.float64
def test_one_parameter_model_is_a_curve_in_the_simplex():
    p = to_barycentric(plot.surface([0, 1, 2]).lines[-1].get_xydata())
    assert_allclose(p[0] * p[2], p[1] ** 2, atol=1e-12)
    assert_allclose(p[:, [0, -1]], [[1, 0], [0, 0], [0, 1]], atol=1e-12)


@pytest.mark.float64
def test_rulings_share_the_outline_of_the_simplex():
    ax = plot.rulings(toric.ruled_chart(TOY), [-0.5], ax=plot.surface(TOY))
    ends = to_barycentric(np.transpose(ax.lines[-1].get_data_3d())).T
    assert_allclose(ends, [[0, 0.5, 0, 0.5], [0.5, 0, 0.5, 0]], atol=1e-12)
    assert len(ax.texts) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.convergence(None), "history=True"),
        (lambda: plot.ellipses([0, 0], [[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: plot.ellipses([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: plot.ellipses([0, 0], [1, 1], coordinates=(0, 2)), "coordinates"),
        (lambda: plot.contours(jnp.sum, (1, 0), (0, 1)), "xlim"),
        (lambda: plot.contours(jnp.sin, *BOX), "function must return shape"),
        (lambda: plot.vector_field(jnp.log, (-2, -1), (0, 1)), "finite nowhere"),
        (lambda: plot.flows(np.zeros((4, 5))), "paths must have shape"),
        (lambda: plot.polytope(ng.Binary(4)), "2 or 3 statistics"),
        (lambda: plot.polytope(ng.Binary(3), ax=plt.gca()), "projection"),
        (lambda: plot.surface(range(5)), "statistics="),
        (lambda: plot.surface(ng.Finite.saturated(4)), "fewer statistics"),
    ],
)
def test_invalid_input_raises_with_the_argument_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_without_the_extras_importing_works_and_drawing_names_the_extra():
    program = """
import sys
sys.modules.update(matplotlib=None, sympy=None)
from natgrad_jax import plot
plot.flows([[0, 0], [1, 1]])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stderr.endswith('needs matplotlib: pip install "natgrad_jax[plot]"\n')


def test_vector_field_of_a_new_objective_does_not_recompile():
    plot.vector_field(toric.mixture_field([0, 2, 1, 5], TOY), (0, 2), (0, 1), resolution=7)
    with record_compilations() as compilations:
        plot.vector_field(toric.mixture_field([1, 0, 4, 2], TOY), (0, 2), (0, 1), resolution=7)
    assert compilations == []
