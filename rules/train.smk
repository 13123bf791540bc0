# Training, the selection of a sweep's best trial, and the import of weights (docs/released.md).

from otter.core.run_directory import COST_FILE

# Compute nodes often have no network.
IMPORTS_ON_LOGIN_NODE = ON_CLUSTER and CONFIG.dataset.download_on_login_node


# Snakemake deletes a job's outputs when it starts or fails, so the weights and checkpoints are not among them.
rule train:
    input:
        lambda w: GRAPH.list_training_inputs(get_run(w)),
    output:
        STORE.root / "runs" / "{run}" / COST_FILE,
    log:
        LOGS / "train" / "{run}.log",
    wildcard_constraints:
        run=match_runs("train"),
    conda:
        ENVIRONMENT
    threads: bind_threads(request_training)
    resources:
        **bind_resources(request_training),
    params:
        launcher=bind_launcher(request_training),
        deadline=lambda w: request_training(w).list_deadline_options(ON_CLUSTER),
        data=lambda w: PLAN.get_dataset_path(get_run(w).task),
        job=lambda w: job_specs.build_train_job(PLAN, get_run(w)).model_dump_json(),
    shell:
        format_job("train {params.job:q} {params.data:q} {params.deadline}", launcher="{params.launcher}")


rule choose_learning_rate:
    input:
        lambda w: GRAPH.list_inputs(ARTIFACTS.runs[get_run(w).name]),
    output:
        STORE.root / "runs" / "{run}" / COST_FILE,
    log:
        LOGS / "choose_learning_rate" / "{run}.log",
    wildcard_constraints:
        run=match_runs("choose_learning_rate"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        trials=lambda w: list(map(PLAN.get_run_directory, get_run(w).trials)),
        directory=subpath(output[0], parent=True),
    shell:
        format_job("best-run {params.directory:q} {params.trials:q}")


rule import_weights:
    input:
        lambda w: GRAPH.list_inputs(ARTIFACTS.runs[get_run(w).name]),
    output:
        STORE.root / "runs" / "{run}" / COST_FILE,
    log:
        LOGS / "import_weights" / "{run}.log",
    wildcard_constraints:
        run=match_runs("import_weights"),
    localrule: IMPORTS_ON_LOGIN_NODE
    conda:
        ENVIRONMENT
    threads: bind_threads(request_import)
    resources:
        **bind_resources(request_import),
    params:
        launcher=bind_launcher(request_import, ON_CLUSTER and not IMPORTS_ON_LOGIN_NODE),
        job=lambda w: job_specs.build_import_job(PLAN, get_run(w)).model_dump_json(),
    shell:
        format_job("import {params.job:q} --threads {threads}", launcher="{params.launcher}")


if EXPERIMENT.is_rehearsal:

    rule check_gpu:
        input:
            lambda w: GRAPH.list_trigger(),
        output:
            PLAN.gpu_check,
        log:
            LOGS / "check_gpu.log",
        conda:
            ENVIRONMENT
        threads: 1
        resources:
            **bind_resources(request_gpu_check),
        params:
            launcher=bind_launcher(request_gpu_check),
            needed=["--needed"] * CONFIG.machine.needs_gpu,
        shell:
            format_job("check-gpu {output:q} {params.needed}", planned="", launcher="{params.launcher}")


if PLAN.timed_run:
    request_timing = lambda w: Request(PLAN.timed_run.machine, PLAN.timed_run.cluster, 1, 1)

    rule time_precisions:
        input:
            ancient(PLAN.get_dataset_path(WEATHER)),
            lambda w: GRAPH.list_gpu_check(PLAN.precision_times),
        output:
            PLAN.precision_times,
        log:
            LOGS / "time_precisions.log",
        conda:
            ENVIRONMENT
        threads: bind_threads(request_timing)
        resources:
            **bind_resources(request_timing),
        params:
            launcher=bind_launcher(request_timing),
            settings=lambda w: PLAN.timed_run.config.model_dump_json(),
        shell:
            format_job(
                "time-precisions {params.settings:q} {input[0]:q} {output:q} --threads {threads}",
                launcher="{params.launcher}",
            )
