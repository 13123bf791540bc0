"""The only code that knows Snakemake or SLURM: jobs, resources, preflight checks, estimates and status."""
