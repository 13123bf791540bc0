"""Run local jobs in forks of a process that has already imported their libraries.

A job's shell command starts `client.py`, which connects to the `dispatcher` thread in Snakemake's process.
That passes the connection to a `server.py` with the job's interpreter, environment and libraries, which
forks. The fork imports otter itself, so a job always runs the current source.

`client.py` and `server.py` are run by path, and import only the standard library.
"""
