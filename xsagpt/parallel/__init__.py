"""The processes of a run, and their shares of the weights."""
