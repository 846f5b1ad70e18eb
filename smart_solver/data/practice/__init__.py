"""Seeded practice puzzles for each of the eight skills. Only the picture tells the answer."""
