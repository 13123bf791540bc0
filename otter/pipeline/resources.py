"""What each job requests, and how its command is spread over the GPUs that it gets."""

import math
import shlex
import sys
from typing import Any, NamedTuple

from otter.config.schema import Cluster, Machine
from otter.pipeline.gpus import list_visible_gpus
from otter.runtime.errors import OtterError

# Every resource that a job may have. A rule declares them all.
RESOURCE_NAMES = (
    *("cpus_per_task", "mem_mb", "runtime", "slurm_account", "slurm_partition", "qos", "slurm_extra"),
    *("gres", "constraint", "nodes", "slurm_gpus", "local_gpu"),
)


def compute_node_layout(cluster: Cluster, gpu_count: int) -> tuple[int, int]:
    """Return the number of nodes for `gpu_count` GPUs, and the GPUs on each."""
    node_count = math.ceil(gpu_count / cluster.gpus_per_node)
    if gpu_count % node_count:
        raise OtterError(
            f"machine.gpus: {gpu_count} GPUs cannot be shared evenly among {node_count} nodes of "
            f"{cluster.gpus_per_node} (cluster.gpus_per_node). Use {node_count * (gpu_count // node_count)}."
        )
    return node_count, gpu_count // node_count


def build_cpu_resources(cluster: Cluster, cpus: int, memory_gb: float, hours: float) -> dict[str, Any]:
    """`cpus_per_task` is explicit because Snakemake caps `threads` at the login node's cores."""
    resources = {
        "cpus_per_task": cpus,
        "mem_mb": int(1000 * memory_gb) if cluster.request_memory else 0,
        "runtime": math.ceil(60 * min(hours, cluster.wall_hours)),
        "slurm_account": cluster.account,
        "slurm_partition": cluster.partition,
        "qos": cluster.qos,
        "slurm_extra": shlex.join(cluster.sbatch) or None,
    }
    return {name: value for name, value in resources.items() if value is not None}


class Request(NamedTuple):
    """The resources of a job that trains or forecasts."""

    machine: Machine
    cluster: Cluster
    gpus: int
    hours: float
    cpu_memory_gb: float = 4  # of a job without a GPU

    def build_resources(self, on_cluster: bool) -> dict[str, Any]:
        machine, cluster = self.machine, self.cluster
        if not self.gpus:
            return build_cpu_resources(cluster, machine.threads, self.cpu_memory_gb, self.hours)
        nodes, gpus = compute_node_layout(cluster, self.gpus if on_cluster else 1)
        return build_cpu_resources(cluster, machine.threads * gpus, machine.memory_gb * gpus, self.hours) | {
            "gres": f"gpu:{cluster.gpu}:{gpus}" if cluster.gpu else f"gpu:{gpus}",
            "slurm_partition": cluster.gpu_partition or cluster.partition,
            "qos": cluster.gpu_qos or cluster.qos,
            "constraint": cluster.constraint,
            "nodes": nodes,
            "slurm_gpus": self.gpus,
            "local_gpu": min(self.gpus, len(list_visible_gpus())),
        }

    def count_threads(self, on_cluster: bool, cores: int) -> int:
        """On one machine, the `cores` are shared so that a job can run on each GPU."""
        share = max(1, cores // len(list_visible_gpus())) if self.gpus and list_visible_gpus() else cores
        return min(self.machine.threads, self.machine.threads if on_cluster else share) * max(1, self.gpus)

    def build_launcher(self, python: str, on_cluster: bool) -> str:
        """Return the start of a shell command that runs `otter` once for each GPU."""
        nodes, gpus = compute_node_layout(self.cluster, self.gpus or 1) if on_cluster else (1, self.gpus)
        torchrun = f"{python} -m torch.distributed.run --nproc-per-node {gpus}"
        if nodes > 1:
            cpus = self.machine.threads * gpus
            srun = f"srun --nodes {nodes} --ntasks {nodes} --cpus-per-task {cpus} --kill-on-bad-exit"
            rendezvous = "--rdzv-backend c10d --rdzv-endpoint $(hostname):$((20000 + SLURM_JOB_ID % 10000))"
            return f"{srun} env {torchrun} --nnodes {nodes} {rendezvous} -m otter"
        command = f"{torchrun} --standalone -m otter" if gpus > 1 else f"{python} -m otter"
        if self.gpus and list_visible_gpus() and not on_cluster:
            return f"{shlex.quote(sys.executable)} -m otter.pipeline.gpus {self.gpus} env {command}"
        return command

    def list_deadline_options(self, on_cluster: bool) -> list[str]:
        """For a job that saves and requeues itself. The margin leaves it half of a short allocation."""
        limit_seconds = 60 * math.ceil(60 * min(self.hours, self.cluster.wall_hours))
        margin = min(60 * self.cluster.warning_minutes, limit_seconds / 2)
        return [f"--margin={margin:g}", *["--requeue"] * on_cluster]
