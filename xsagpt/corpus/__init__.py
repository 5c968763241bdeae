"""From a `dataset` setting to batches. data/README.md describes the design."""
