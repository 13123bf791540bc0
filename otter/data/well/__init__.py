"""Trajectories in The Well's format."""
