"""The tables, each a function from `Results` to a `Table`."""
