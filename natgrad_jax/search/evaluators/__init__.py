"""Evaluation of a population: traced, in Python, sharded over devices, or in chunks."""
