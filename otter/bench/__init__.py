"""`otter bench`: each case times a routine of the workflow and its reference implementation."""
