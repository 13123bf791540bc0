"""Weights files: reading and writing them, locating them, and converting the upstream (paper) layout."""
