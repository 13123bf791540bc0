"""The config schema and its loader."""
