"""Generating and translating with a trained model."""
