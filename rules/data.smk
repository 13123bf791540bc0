# Raw data -> frames on the model's grid -> a split of them with statistics. See docs/data.md.
# The frames are not declared as outputs: Snakemake would delete them when a job fails.

from otter.config.dataset import Selection, SplitSettings
from otter.data.io.files import is_url

SOURCE, SLICE_COUNT = job_specs.build_data_source(PLAN), job_specs.count_slices(PLAN)
FRAMES, IS_SIMULATED = STORE.get_directory(ARTIFACTS.frames), PLAN.is_simulated(WEATHER)
SIMULATION = [ancient(SOURCE.location)] if IS_SIMULATED else []
READS_ON_LOGIN_NODE = is_url(SOURCE.location) and CONFIG.dataset.download_on_login_node
DATA_LOGS = LOGS / "data"


rule data:
    input:
        PLAN.get_dataset_path(WEATHER),
        PUBLIC.data_report,


if IS_SIMULATED:
    # SPEEDY comes with the extra `gcm`, which is installed beside Snakemake and not in the jobs' environment.
    SPEEDY = CONFIG.dataset.simulation.model == "speedy"

    rule simulate_atmosphere:
        output:
            temp(directory(SOURCE.location)),
        log:
            DATA_LOGS / "simulate.log",
        conda:
            None if SPEEDY else ENVIRONMENT
        threads: 2 if SPEEDY else 1
        resources:
            **(request_cpus(2, 4, 12) if SPEEDY else request_cpus(1, 1, 0.5)),
        params:
            settings=CONFIG.dataset.simulation.model_dump_json(),
        shell:
            format_job("simulate {params.settings:q} {output:q}")


rule index_data:
    input:
        GRAPH.list_gpu_check(FRAMES / "index.npz"),
        SIMULATION,
    output:
        FRAMES / "index.npz",
    log:
        DATA_LOGS / "index.log",
    localrule: READS_ON_LOGIN_NODE
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        **request_cpus(cpus=1, memory_gb=4, hours=12),
    params:
        source=lambda _: SOURCE.model_dump_json(),
        selection=CONFIG.dataset.extract_section(Selection).model_dump_json(),
    shell:
        format_job("index {params.source:q} {params.selection:q} {output:q}")


rule regrid:
    input:
        SIMULATION,
        catalogue=ancient(rules.index_data.output[0]),
    output:
        temp(FRAMES / "slice-{number}-of-{slices}.json"),
    log:
        DATA_LOGS / "regrid-{number}-of-{slices}.log",
    wildcard_constraints:
        number=r"\d+",
        slices=r"\d+",
    localrule: READS_ON_LOGIN_NODE
    conda:
        ENVIRONMENT
    threads: 4
    resources:
        **request_cpus(cpus=4, memory_gb=4, hours=12),
    params:
        source=lambda _: SOURCE.model_dump_json(),
    shell:
        format_job(
            "regrid {params.source:q} {input.catalogue:q} {wildcards.number} {wildcards.slices} {output:q} --threads {threads}"
        )


rule join_slices:
    input:
        [ancient(FRAMES / f"slice-{n+1}-of-{SLICE_COUNT}.json") for n in range(SLICE_COUNT)],
        catalogue=ancient(rules.index_data.output[0]),
    output:
        FRAMES / "moments.npz",
    log:
        DATA_LOGS / "join.log",
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        **request_cpus(cpus=1, memory_gb=4, hours=1),
    shell:
        format_job("join {input.catalogue:q} {output:q}")


rule summarise_data:
    input:
        ancient(rules.join_slices.output[0]),
    output:
        PLAN.get_dataset_path(WEATHER),
    log:
        DATA_LOGS / "summarise.log",
    conda:
        ENVIRONMENT
    threads: 4
    resources:
        **request_cpus(cpus=4, memory_gb=4, hours=6),
    params:
        usage=CONFIG.dataset.extract_section(SplitSettings).model_dump_json(),
        simulated="--simulated" if IS_SIMULATED else "",
    shell:
        format_job("summarise {input:q} {params.usage:q} {output:q} {params.simulated} --threads {threads}")
