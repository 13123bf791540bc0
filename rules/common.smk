# The shell commands, wildcards and resources of the other files' rules.

from otter.pipeline.invocation import hide_credentials
from otter.pipeline.resources import RESOURCE_NAMES, Request, build_cpu_resources
from otter.pipeline.sbatch import cancel_jobs_at_exit
from otter.runtime.fork_server.dispatcher import serve_jobs, wrap_python_command

hide_credentials(workflow, CONFIG)

IS_LOCAL = workflow.is_main_process and not ON_CLUSTER
JOB_PYTHON = wrap_python_command(PYTHON) if IS_LOCAL else PYTHON
if IS_LOCAL:
    serve_jobs()
elif workflow.is_main_process:
    cancel_jobs_at_exit(lambda: getattr(workflow.remote_execution_settings, "immediate_submit", False))


def format_module_command(name):
    return f"{JOB_PYTHON} -m {name}".replace("{", "{{").replace("}", "}}")


def add_log(command):
    """The log outlives a signal, after which a job may still be saving."""
    return f"{command} 2>&1 | (trap '' INT TERM; tee {{log:q}})"


def format_job(arguments, planned="--planned {output:q}", launcher=None):
    return add_log(f"{launcher or format_module_command('otter')} job {planned} {arguments}")


def match_any(names):
    return "|".join(map(re.escape, names)) or "(?!)"


def match_directories(specs):
    return match_any(STORE.get_directory(spec).name for spec in specs)


def request_cpus(cpus, memory_gb, hours):
    return build_cpu_resources(CONFIG.cluster, cpus, memory_gb, hours)


def bind_resources(get_request):
    """Return resources that follow a job's wildcards, through `get_request`."""
    return {n: lambda w, n=n: get_request(w).build_resources(ON_CLUSTER).get(n) for n in RESOURCE_NAMES}


def bind_threads(get_request):
    return lambda w: get_request(w).count_threads(ON_CLUSTER, workflow.resource_settings.cores or 1)


def bind_launcher(get_request, on_cluster=ON_CLUSTER):
    return lambda w: get_request(w).build_launcher(JOB_PYTHON, on_cluster)


def get_run(wildcards):
    return PLAN.runs_by_directory[wildcards.run]


def get_system(wildcards):
    return PLAN.systems_by_directory[wildcards.directory]


def match_runs(rule):
    return match_any(
        name for name, run in PLAN.runs_by_directory.items() if job_specs.get_run_rule(run) == rule
    )


def match_score_parts(rule):
    systems = ARTIFACTS.systems.items()
    return match_directories(s.parts for name, s in systems if job_specs.get_score_rule(PLAN, name) == rule)


def request_training(wildcards):
    run = get_run(wildcards)
    return Request(run.machine, run.cluster, run.gpu_count, run.cluster.wall_hours)


def request_import(wildcards):
    return request_training(wildcards)._replace(gpus=0 if IMPORTS_ON_LOGIN_NODE else 1, hours=4)


def request_scoring(wildcards):
    return job_specs.build_score_request(PLAN, get_system(wildcards))


def request_export(wildcards):
    return job_specs.build_score_request(PLAN, get_system(wildcards), hours=4)


def request_crosscheck(wildcards):
    return job_specs.build_score_request(PLAN, EXPERIMENT.crosschecked_system, hours=1)


def request_gpu_check(wildcards):
    return Request(CONFIG.machine, CONFIG.cluster, 1, 0.25)


def get_caption(name):
    spec = EXPERIMENT.reports[name]
    is_simulated = PLAN.is_simulated(spec.task or WEATHER)
    return "**Simulated data, not the real world.** " * is_simulated + spec.definition.caption


def add_to_report(copies, category):
    caption = {"caption": "captions/caption.rst", "category": category}
    labels = [{"name": "{name}", "format": copy.suffix[1:]} for copy in copies]
    return [report(str(copy), labels=label, **caption) for copy, label in zip(copies, labels)]
