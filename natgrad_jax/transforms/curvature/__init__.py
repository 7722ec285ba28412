"""Products with Fisher matrices, solvers of damped systems, and the damping rule."""
