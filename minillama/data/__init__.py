"""The data pipeline, a module for each stage.

discovery -> readers -> cleaning -> splitting -> deduplication -> cache -> tokenization: `corpus`
runs these. packing -> batching: `datasets` sets these up from a corpus and a config.
"""
