"""Weights: their layout in memory, their average and their files."""
