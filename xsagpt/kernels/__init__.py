"""Faster back ends for `Attention.softmax`. Each is used only after it has agreed with model.py."""
