"""The paper's tables and figures, computed from score directories only."""
