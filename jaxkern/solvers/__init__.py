"""The solvers of the regularised kernel system."""
