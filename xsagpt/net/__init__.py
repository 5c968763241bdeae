"""What model.py imports. It needs only torch, and each run and export carries a copy."""
