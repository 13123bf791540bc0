# Forecast the test period, score it, and export or cross-check the forecasts (docs/scoring.md).

from otter.pipeline.score_job import build_score_job
from otter.pipeline.sharing import get_shared_parts_path


rule climatology_deviation:
    input:
        ancient(PLAN.get_dataset_path(WEATHER)),
    output:
        STORE.get_marker(ARTIFACTS.deviation),
    log:
        LOGS / "data" / "deviation.log",
    conda:
        ENVIRONMENT
    threads: 4
    resources:
        **request_cpus(cpus=4, memory_gb=4, hours=6),
    shell:
        format_job("deviation {input:q} {output:q} --threads {threads}")


rule score:
    input:
        lambda w: GRAPH.list_part_inputs(get_system(w), w.part),
    output:
        STORE.root / "score_parts" / "{directory}" / "{part}" / "about.json",
    log:
        LOGS / "score" / "{directory}-{part}.log",
    wildcard_constraints:
        directory=match_score_parts("score"),
    conda:
        ENVIRONMENT
    threads: bind_threads(request_scoring)
    resources:
        **bind_resources(request_scoring),
    params:
        launcher=bind_launcher(request_scoring),
        deadline=lambda w: request_scoring(w).list_deadline_options(ON_CLUSTER),
        job=lambda w: build_score_job(PLAN, get_system(w)).model_dump_json(),
        part=subpath(output[0], parent=True),
        shared=lambda w, output: get_shared_parts_path(Path(output[0]).parent),
    shell:
        format_job(
            "score {params.job:q} {wildcards.part:q} {params.part:q} --shared {params.shared:q} "
            "{params.deadline} --threads {threads}",
            launcher="{params.launcher}",
        )


use rule score as score_baseline with:
    wildcard_constraints:
        directory=match_score_parts("score_baseline"),


# Local, since compute nodes often have no network.
use rule score as score_remote with:
    wildcard_constraints:
        directory=match_score_parts("score_remote"),
    localrule: True


rule merge_scores:
    input:
        lambda w: GRAPH.list_merge_inputs(get_system(w)),
    output:
        STORE.root / "{kind}" / "{directory}" / "system.json",
    log:
        LOGS / "merge_scores" / "{kind}-{directory}.log",
    wildcard_constraints:
        kind="scores|task_scores",
        directory=match_directories(ARTIFACTS.scores.values()),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        lineage=lambda w: json.dumps(
            {run.name: str(PLAN.get_run_directory(run)) for run in EXPERIMENT.systems[get_system(w)].lineage}
        ),
        parts=lambda w: PLAN.list_score_parts(get_system(w)),
        scores=subpath(output[0], parent=True),
    shell:
        format_job("merge-scores {params.lineage:q} {params.scores:q} {params.parts:q}")


rule export:
    input:
        lambda w: GRAPH.list_inputs(ARTIFACTS.exports[get_system(w)]),
    output:
        directory(STORE.root / "forecasts" / "{directory}" / "forecast.zarr"),
    log:
        LOGS / "export" / "{directory}.log",
    wildcard_constraints:
        directory=match_directories(ARTIFACTS.exports.values()),
    conda:
        ENVIRONMENT
    threads: bind_threads(request_export)
    resources:
        **bind_resources(request_export),
    params:
        launcher=bind_launcher(request_export),
        job=lambda w: build_score_job(PLAN, get_system(w)).model_dump_json(),
        export=CONFIG.report.export.model_dump_json(),
        batch=CONFIG.scoring.batch,
    shell:
        format_job(
            "export {params.job:q} {params.export:q} {params.batch} {output:q} --threads {threads}",
            launcher="{params.launcher}",
        )


rule forecast_cases:
    input:
        lambda w: GRAPH.list_inputs(ARTIFACTS.cases[get_system(w)]),
    output:
        STORE.root / "cases" / "{directory}" / "cases.json",
    log:
        LOGS / "forecast_cases" / "{directory}.log",
    wildcard_constraints:
        directory=match_directories(ARTIFACTS.cases.values()),
    conda:
        ENVIRONMENT
    threads: bind_threads(request_export)
    resources:
        **bind_resources(request_export),
    params:
        launcher=bind_launcher(request_export),
        job=lambda w: build_score_job(PLAN, get_system(w)).model_dump_json(),
        cases=subpath(output[0], parent=True),
        batch=CONFIG.scoring.batch,
    shell:
        format_job(
            "cases {params.job:q} {params.cases:q} {params.batch} --threads {threads}",
            launcher="{params.launcher}",
        )


if ARTIFACTS.crosscheck:

    rule crosscheck:
        input:
            lambda w: GRAPH.list_inputs(ARTIFACTS.crosscheck),
        output:
            STORE.get_marker(ARTIFACTS.crosscheck),
        log:
            LOGS / "crosscheck.log",
        conda:
            ENVIRONMENT
        threads: bind_threads(request_crosscheck)
        resources:
            **bind_resources(request_crosscheck),
        params:
            launcher=bind_launcher(request_crosscheck),
            job=lambda w: build_score_job(PLAN, EXPERIMENT.crosschecked_system).model_dump_json(),
        shell:
            format_job(
                "crosscheck {params.job:q} {output:q} --threads {threads}", launcher="{params.launcher}"
            )
