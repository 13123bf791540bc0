# From weather data to the tables and figures of the Otter Weather paper. See docs/workflow.md.

import gc
import json
import re
import sys

gc.disable()  # until the rules are defined: planning makes little garbage, and collecting it is slow

from snakemake.settings.types import DeploymentMethod

from otter.config.tasks import WEATHER
from otter.experiment.specs import Variant
from otter.pipeline import jobs as job_specs
from otter.pipeline.gpus import list_visible_gpus
from otter.pipeline.graph import JobGraph
from otter.pipeline.invocation import build_python_command, freeze_plan
from otter.runtime.errors import OtterError
from otter.runtime.installation import WORKFLOW_DIRECTORY

try:
    GRAPH = JobGraph(workflow)
    print(*GRAPH.plan.list_notes(), sep="\n", file=sys.stderr)
except (OtterError, OSError) as error:
    sys.exit(f"Error: {error}")

PLAN, STORE, PUBLIC = GRAPH.plan, GRAPH.store, GRAPH.public
EXPERIMENT, ARTIFACTS, CONFIG, ON_CLUSTER = PLAN.experiment, PLAN.artifacts, PLAN.config, PLAN.on_cluster
PYTHON = build_python_command(DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method)
LOGS = PLAN.results / "logs"
ENVIRONMENT = str(WORKFLOW_DIRECTORY / "envs" / "otter.yaml")

# Without a cluster, jobs share the machine's GPUs.
if not ON_CLUSTER and list_visible_gpus():
    workflow.register_resource("local_gpu", len(list_visible_gpus()))


include: "rules/common.smk"
include: "rules/data.smk"
include: "rules/train.smk"
include: "rules/score.smk"
include: "rules/reports.smk"
include: "rules/tasks.smk"
include: "rules/publish.smk"
include: "rules/bundle.smk"


rule all:
    default_target: True
    input:
        lambda w: GRAPH.list_default_targets(),


include: "rules/targets.smk"


gc.freeze()
gc.enable()


onstart:
    GRAPH.start(list(workflow.dag.needrun_jobs()))
    workflow.config_settings.config_args = freeze_plan(PLAN)


onsuccess:
    GRAPH.finish()
    GRAPH.check_targets()


onerror:
    GRAPH.finish()
