cores: all
# Settings reach Snakemake as keys in file names, so edits to rules and environments rebuild nothing.
rerun-triggers: mtime
# Every job either resumes or writes its outputs atomically, so an interrupted one is simply run again.
rerun-incomplete: true
# The default scheduler starts a solver for every decision, which takes longer than many of the jobs.
scheduler: greedy
