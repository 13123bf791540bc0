"""Send `python -m otter` and `python -m snakemake` to the fork server that the tests share.

Each Snakemake would otherwise start servers of its own, and the tests start it hundreds of times.
"""

import os
import sys

LIBRARIES = "xarray zarr h5py scipy.special scipy.sparse snakemake.cli snakemake.workflow"

# `otter run` replaces its process by Snakemake, which is then sent.
if sys.orig_argv[1:3] in (["-m", "otter"], ["-m", "snakemake"]) and sys.orig_argv[3:4] != ["run"]:
    import json

    # By path, since the `otter` on PYTHONPATH may be an edited copy.
    sys.path.append(__file__.replace("tests/fork_server/sitecustomize.py", "otter/runtime/fork_server"))
    import client

    server = json.loads(os.environ["TEST_FORK_SERVER"])
    libraries = [*client.LIBRARIES["train"], *client.LIBRARIES["draw"], *LIBRARIES.split()]
    environment = server["environment"] | {"PYTHONPATH": __file__.removesuffix("/sitecustomize.py")}
    client.run_in_fork(server["address"], ["run_test_command", *sys.orig_argv[2:]], libraries, environment)
    sys.path.pop()
