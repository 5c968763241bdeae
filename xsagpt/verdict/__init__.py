"""One idea against one baseline, by a fixed protocol. docs/verdict.md describes it."""
