# Targets that only collect other rules' outputs. This file comes last, to see all other rules' names.

from otter.experiment.specs import RELEASED_TARGETS
from otter.reporting.catalogue import DOCUMENT, SAMPLE_TABLE
from otter.reporting.paper_items import PAPER_ITEMS


# Naming one of these, or a released model, changes the whole plan: see docs/cluster.md and docs/released.md.
rule rehearsal:
    input:
        lambda w: (
            [PLAN.gpu_check, *[PLAN.precision_times] * bool(PLAN.timed_run), *GRAPH.list_default_targets()]
            if EXPERIMENT.is_rehearsal
            else []
        ),


rule released:
    input:
        lambda w: GRAPH.list_default_targets() if EXPERIMENT.variant is Variant.RELEASED else [],


# With no output, the verdict is printed each time.
rule released_sample:
    input:
        lambda w: GRAPH.list_default_targets(),
        lambda w: GRAPH.list_markers(PLAN.reports[DOCUMENT].inputs),
    log:
        LOGS / "released_sample.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=lambda w: PLAN.draw_jobs[DOCUMENT].model_copy(update={"function": SAMPLE_TABLE}).model_dump_json(),
    shell:
        format_job("draw {params.job:q}", planned="")


for name in RELEASED_TARGETS:

    rule:
        name:
            name
        input:
            lambda w: GRAPH.list_default_targets() if EXPERIMENT.variant is Variant.RELEASED else [],


# By itself, it holds what is finished and trains nothing.
rule reproduction:
    input:
        PUBLIC.document,


for name in PAPER_ITEMS:

    rule:
        name:
            name
        input:
            lambda w, name=name: GRAPH.list_item_files(name),


# The scores of each row of `forecasts`, and of each row of our recipe.
for name, system in EXPERIMENT.systems.items():
    if system.stored and workflow.is_rule(name):
        sys.exit(f"Error: forecasts.{name}: a target has this name. Choose another.")
    is_ours = CONFIG.runs.get(name) and "ours" in system.runs[0].tags and not workflow.is_rule(name)
    if system.stored or is_ours:

        rule:
            name:
                name
            input:
                GRAPH.list_public_scores([name]),
