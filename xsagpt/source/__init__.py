"""The text of the code behind a run: its copy, and whether two runs shared it."""
