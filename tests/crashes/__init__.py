"""Crashes runs of generated agent trees at every point, and compares them with undisturbed ones."""
