"""From raw files to a dataset: selection, quality checks, statistics and the report."""
