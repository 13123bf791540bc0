# Your account, partitions and GPUs go in the `cluster` section of otter.yaml: see docs/cluster.md.
executor: cluster-generic
cluster-generic-submit-cmd: sh .snakemake/slurm/otter.sh submit   # the workflow writes this script
cluster-generic-status-cmd: sh .snakemake/slurm/otter.sh status
cluster-generic-cancel-cmd: .snakemake/slurm/cancel
jobs: 64
local-cores: 4          # of the login node, for downloads and figures
resources:
  slurm_gpus: 64        # the most in use at once. Its presence also selects the paper preset
retries: 3              # of failed jobs. Requeueing at the time limit does not count as a retry
keep-going: true
latency-wait: 60
