"""Solves SMART-101 picture puzzles. The stages are in `smart_solver.pipeline`."""
