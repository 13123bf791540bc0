"""Share a machine's GPUs among jobs. `python -m otter.pipeline.gpus N COMMAND...` runs it on N of them."""

import fcntl
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from otter.runtime.nvidia import list_visible_gpus

LOCK_DIRECTORY = Path(".snakemake") / "gpus"


def lock_gpus(count: int) -> list[str]:
    """Lock `count` GPUs until this process ends. Snakemake starts no more jobs than there are GPUs."""
    LOCK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    locked: list[str] = []
    while True:
        for gpu in (gpu for gpu in list_visible_gpus() if gpu not in locked):
            file = os.open(LOCK_DIRECTORY / gpu.replace("/", "-"), os.O_CREAT | os.O_RDWR)
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.set_inheritable(os.dup(file), True)
                locked.append(gpu)
            os.close(file)
            if len(locked) == count:
                return locked
        time.sleep(1)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(lock_gpus(int(sys.argv[1])))
    os.execvp(sys.argv[2], sys.argv[2:])
