"""What is tried on a small copy of a network: the checks before training, and the fingerprint."""
