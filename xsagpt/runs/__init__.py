"""A run's folder: its record, its checkpoints, and what may continue it."""
