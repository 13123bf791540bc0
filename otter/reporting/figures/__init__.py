"""The figures, each a function from `Results` to a `Figure`."""
