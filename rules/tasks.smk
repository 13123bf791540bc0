# The tasks in The Well's format: fetch or simulate, and check (docs/acoustics.md).
# Training, scoring, tables and figures use the same rules as the weather.

TASK_LOGS = LOGS / "tasks"

for task, source in PLAN.inputs.tasks.items():
    settings, task_data, index_path = CONFIG.tasks[task], PLAN.locate_task(task), PLAN.get_dataset_path(task)
    task_files = [path for paths in task_data.files.values() for path in paths]
    is_sample = source.directory not in (None, task_data.directory)
    task_inputs = task_files if task_files and not is_sample else [task_data.directory]

    if not source.directory:

        rule:
            name:
                f"simulate_{task}"
            output:
                directory(task_data.directory),
            log:
                TASK_LOGS / task / "simulate.log",
            conda:
                ENVIRONMENT
            threads: 1
            resources:
                **request_cpus(cpus=1, memory_gb=2, hours=12),
            params:
                dataset=settings.dataset,
                settings=settings.simulation.model_dump_json(),
            shell:
                format_job("simulate-waves {params.dataset} {params.settings:q} {output:q}")

    if source.url:

        # A partial download is not an output, so it outlives a failed job.
        rule:
            name:
                f"download_{task}"
            input:
                GRAPH.list_gpu_check(task_files[0]),
            output:
                source.directory / "data" / "{split}" / "{file}.hdf5",
            log:
                TASK_LOGS / task / "download-{split}-{file}.log",
            localrule: CONFIG.dataset.download_on_login_node
            conda:
                ENVIRONMENT
            threads: 1
            resources:
                **request_cpus(cpus=1, memory_gb=1, hours=12),
            params:
                url=lambda w, base=source.url: f"{base}/data/{w.split}/{w.file}.hdf5",
                attempts=CONFIG.dataset.read_attempts,
            shell:
                format_job("download-well {params.url:q} {output:q} --attempts {params.attempts}")

    if is_sample:

        rule:
            name:
                f"sample_{task}"
            input:
                ancient(task_files[0]),
            output:
                directory(task_data.directory),
            log:
                TASK_LOGS / task / "sample.log",
            localrule: True
            conda:
                ENVIRONMENT
            shell:
                format_job("sample-well {input:q} {output:q}")

    rule:
        name:
            f"index_{task}"
        input:
            [ancient(path) for path in task_inputs if path.exists() or not index_path.exists()],
        output:
            index_path,
        log:
            TASK_LOGS / task / "index.log",
        conda:
            ENVIRONMENT
        threads: 1
        resources:
            **request_cpus(cpus=1, memory_gb=2, hours=8),
        params:
            directory=lambda w, path=task_data.directory: str(path),
            logarithmic=json.dumps(settings.logarithmic),
        shell:
            format_job("index-well {params.directory:q} {params.logarithmic:q} {output:q}")

    rule:
        name:
            f"task_{task}"
        input:
            PUBLIC.list_table_files(task),
            PUBLIC.list_figure_files(f"{task}_rollout"),
