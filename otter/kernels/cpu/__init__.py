"""The CPU fast path. It uses only torch operations, so it needs no compiler."""
