"""Datasets, their windows and the batch loader."""
