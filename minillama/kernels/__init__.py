"""Faster replacements for leaf modules, compilation, and every private torch call."""
