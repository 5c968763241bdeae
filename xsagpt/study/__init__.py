"""Grids of paired runs, and what can be concluded from them."""
