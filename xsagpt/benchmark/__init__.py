"""What bench.py measures, and how it keeps the comparison fair."""
