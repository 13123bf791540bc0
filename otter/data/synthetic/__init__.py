"""Simulated data: an atmosphere, acoustic waves and random noise."""
