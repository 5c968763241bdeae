"""Trained weights, coming in and going out."""
