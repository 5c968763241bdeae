"""An encoder-decoder on model.py's attention. docs/translation.md describes it."""
