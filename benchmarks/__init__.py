"""Benchmarks of minillama against baseline implementations. Run `python -m benchmarks --help`."""
