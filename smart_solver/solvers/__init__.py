"""Puzzles to predictions."""
