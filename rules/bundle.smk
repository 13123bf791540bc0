# What a reviewer needs (docs/workflow.md). With no output, a bundle is packed anew each time it is asked for.

from otter.artifacts.bundle import build_bundle_settings
from otter.config.schema import BASE_RUN

BASE_ARTIFACTS = [ARTIFACTS.runs.get(BASE_RUN), ARTIFACTS.scores.get(BASE_RUN), ARTIFACTS.rivals]


rule bundle_scores:
    input:
        lambda w: GRAPH.list_markers(s for name in PLAN.default_reports for s in PLAN.reports[name].inputs),
    log:
        LOGS / "bundle_scores.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        settings=lambda w: json.dumps(build_bundle_settings(EXPERIMENT, PLAN.inputs, ARTIFACTS)),
        directories=lambda w, input: [Path(path).parent for path in input],
        out=PLAN.results / "bundles" / "scores.tar",
    shell:
        format_job("bundle {params.settings:q} {params.out:q} {params.directories:q}", planned="")


use rule bundle_scores as bundle_base with:
    input:
        lambda w: GRAPH.list_markers(filter(None, BASE_ARTIFACTS)),
    log:
        LOGS / "bundle_base.log",
    localrule: True
    params:
        out=PLAN.results / "bundles" / "base.tar",
