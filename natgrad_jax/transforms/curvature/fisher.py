"""The Fisher matrix of a model, F = Jᵀ·H·J, as a linear map.

With H = Hess ψ it is the generalized Gauss–Newton matrix: Schraudolph, "Fast curvature
matrix-vector products for second-order gradient descent", 2002.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
from jax import Array
from jaxtyping import Float

from natgrad_jax._core.types import Vector

type Function = Callable[[Array], Array]
type Outputs = Float[Array, " output_count"]


@dataclasses.dataclass(frozen=True)
class ModelFisher:
    """Jᵀ·diag(weights)·H·J, where `weights` is constant on each diagonal block of H."""

    model: Function
    point: Vector
    outputs: Outputs
    apply_jacobian: Function  # v ↦ Jv
    apply_output_hessian: Function  # u ↦ Hu
    weights: Outputs | float = 1.0

    @classmethod
    def linearize(cls, point: Vector, model: Function, potential: Function) -> Self:
        """`model` maps flat parameters to flat outputs, and H is the Hessian of `potential`."""
        outputs, apply_jacobian = jax.linearize(model, point)
        apply_hessian = jax.linearize(jax.grad(potential), outputs)[1]
        return cls(model, point, outputs, apply_jacobian, apply_hessian)

    def apply_weighted_jacobian(self, vector: Vector) -> Outputs:
        return self.weights * self.apply_output_hessian(self.apply_jacobian(vector))

    def apply_jacobian_transpose(self, cotangent: Outputs) -> Vector:
        return jax.linear_transpose(self.apply_jacobian, self.point)(cotangent)[0]

    def __call__(self, vector: Vector) -> Vector:
        return self.apply_jacobian_transpose(self.apply_weighted_jacobian(vector))

    def compute_geodesic_correction(self, step: Vector) -> Vector:
        """The gradient that `step` adds through the nonlinearity of the model.

        Transtrum and Sethna, "Improvements to the Levenberg-Marquardt algorithm for nonlinear
        least-squares minimization", 2012.
        """
        remainder = self.model(self.point + step) - self.outputs - self.apply_jacobian(step)
        return self.apply_jacobian_transpose(self.weights * self.apply_output_hessian(remainder))
