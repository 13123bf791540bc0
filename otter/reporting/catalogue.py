"""Every table and figure: one record here, and the function that it names.

The Snakefile reads this module, so the functions are named and not imported.
"""

from typing import Literal, NamedTuple

from otter.config.tasks import ACOUSTICS
from otter.runtime.installation import WORKFLOW_DIRECTORY

REPORTED = WORKFLOW_DIRECTORY / "config" / "reported.yaml"
PUBLISHED = "published"  # the directory of the shipped numbers, and the value of `report.rivals` for them
DOCUMENT = "reproduction"  # the target, and the stem, of the PDF with all verdicts and items
COMPARISON_TABLE = "ablation"  # the target `ablation_<name>` prints one row of it
SystemGroup = Literal[
    "systems", "single", "ensembles", "trained", "pretraining", "runs", "sweeps", "ablations"
]


class ReportDefinition(NamedTuple):
    function: str  # under otter.reporting
    caption: str  # in `snakemake --report`, as reStructuredText
    accepts: SystemGroup = "systems"  # what `report.tables` or `report.figures` may list for it
    needs_rivals: bool = True  # whether it needs the baselines' and the rivals' scores
    ours: SystemGroup | None = None  # which of otter's rows join it with the switch `plus`
    shows_stored: bool = False  # whether stored forecasts join it
    uses_reference: bool = False  # whether it follows `report.reference`
    needs_plus: bool = False  # whether `all` draws it only with that switch
    needs_cost: bool = False  # whether stored forecasts join it only if they state a cost
    averages_seeds: bool = False  # whether it takes every seed of its rows
    expands_sweeps: bool = False  # whether rows with a `sweep` join it, each as its trials
    judges_claims: bool = False  # whether it takes the crosscheck, and its systems' ablations
    claimed_tasks: tuple[str, ...] = ()  # the tasks whose run of the same name it takes, if it lists all
    shows_released: bool = False  # whether the target `released` draws it
    title: str = ""  # of an item of the paper, which also has a target
    default: tuple[str, ...] | None = None  # the rows that it shows unless the config lists others
    listing: str | None = None  # the report whose listing it follows instead
    task: str | None = None  # of its rows, if it is not the weather
    shows_stages: bool = False  # whether it also takes the ancestors and the pooled runs of its systems
    shows_model: bool = False  # whether it draws the settings of its row, and reads no scores
    case: int | None = None  # its index in `MAP_CASES`; it then reads forecasts, and no scores

    @property
    def has_csv(self) -> bool:
        """Whether, as a figure, it publishes the numbers that it plots."""
        return bool(self.title) and not self.shows_model


SAMPLE_TABLE = "tables.sample:build_sample_table"  # printed by the target `released_sample`
TABLES = {
    "deterministic": ReportDefinition(
        "tables.skill:build_deterministic_table",
        "RMSE gain and training cost of this run's models and of the rivals, beside the paper's values.",
        ours="single",
        shows_stored=True,
        uses_reference=True,
        shows_released=True,
    ),
    "probabilistic": ReportDefinition(
        "tables.skill:build_probabilistic_table",
        "Fair CRPS gain, spread/skill and training cost of the ensembles, beside the paper's values.",
        "ensembles",
        ours="ensembles",
        shows_stored=True,
        uses_reference=True,
        shows_released=True,
    ),
    "ablation": ReportDefinition(
        "tables.ablation:build_ablation_table",
        "Each ablation's gain at 24 h and measured cost against its control, beside the paper's values.",
        "ablations",
        needs_rivals=False,
        ours="ablations",
    ),
    "learning_rates": ReportDefinition(
        "tables.sweeps:build_sweep_table",
        "Each candidate of a sweep or learning rate of fine-tuning, its validation loss, and its test gain.",
        "sweeps",
        uses_reference=True,
    ),
    "cost": ReportDefinition(
        "tables.cost:build_cost_table",
        "Measured device time, FLOPs and peak memory of each model, with the runs that count towards it.",
        "trained",
        needs_rivals=False,
        ours="trained",
        shows_stored=True,
        needs_cost=True,
    ),
    "recipe": ReportDefinition(
        "tables.recipe:build_recipe_table",
        "Operations and test errors over all channels, averaged over seeds, and relative to the first row.",
        "trained",
        needs_rivals=False,
        needs_plus=True,
        averages_seeds=True,
    ),
    "reproduction": ReportDefinition(
        "tables.claims:build_reproduction_table",
        "Each claim of the paper, the value measured here, and whether it held.",
        needs_rivals=False,
        judges_claims=True,
        claimed_tasks=(ACOUSTICS,),
        shows_released=True,
    ),
}
FIGURES = {
    "pareto": ReportDefinition(
        "figures.pareto:draw_pareto",
        "Skill against training cost. Open markers are the paper's numbers and filled ones this run's; a "
        "cross has this project's recipe. A line joins the models that no other of their kind beats in both.",
        ours="trained",
        shows_stored=True,
        uses_reference=True,
        shows_released=True,
    ),
    "rmse": ReportDefinition(
        "figures.leads:draw_rmse",
        "Global RMSE of each headline variable by lead, each above its gain over a reference.",
        shows_stored=True,
        uses_reference=True,
    ),
    "crps": ReportDefinition(
        "figures.leads:draw_crps",
        "Global fair CRPS of each headline variable by lead, each above its gain over a reference.",
        "ensembles",
        shows_stored=True,
        uses_reference=True,
        shows_released=True,
    ),
    "acc": ReportDefinition(
        "figures.leads:draw_acc",
        "Anomaly correlation of each headline variable by lead, each above its gain over a reference.",
        shows_stored=True,
        uses_reference=True,
    ),
    "spread_skill": ReportDefinition(
        "figures.calibration:draw_spread_skill",
        "Debiased spread over skill by lead, and rank histograms. A calibrated ensemble is at 1 in both. "
        "One with too little spread is below 1, and its histogram is U-shaped.",
        "ensembles",
        shows_stored=True,
        shows_released=True,
    ),
    "scorecard": ReportDefinition(
        "figures.scorecard:draw_scorecard",
        "RMSE gain over the reference by model, variable and lead. Blue is better.",
        shows_stored=True,
        uses_reference=True,
    ),
    "ablations": ReportDefinition(
        "figures.ablations:draw_ablations",
        "Each ablation's gain at 24 h and its relative cost, as measured here and as the paper reports them.",
        "ablations",
        needs_rivals=False,
    ),
    "spectra": ReportDefinition(
        "figures.spectra:draw_spectra",
        "Zonal energy spectra, each above its ratio to the truth. A forecast that blurs falls on the right.",
        needs_rivals=False,
        shows_stored=True,
        uses_reference=True,
    ),
    "scaling": ReportDefinition(
        "figures.scaling:draw_scaling",
        "Test error against training FLOPs and against parameters, with the candidates of sweeps.",
        "trained",
        ours="pretraining",
        shows_stored=True,
        uses_reference=True,
        expands_sweeps=True,
    ),
    "training": ReportDefinition(
        "figures.training:draw_training",
        "Training and validation loss of each run of the listed models.",
        "trained",
        needs_rivals=False,
    ),
    "maps": ReportDefinition(
        "figures.maps:draw_maps",
        "The first test forecast, the truth, and their difference.",
        needs_rivals=False,
        shows_stored=True,
    ),
    "steps": ReportDefinition(
        "figures.training:draw_steps",
        "Skill against steps, where a rollout counts once for each lead: the validation loss along each "
        "run, and the test gain at 24 h of its final weights. Plus is this project's recipe, not the "
        "paper's.",
        "runs",
        uses_reference=True,
        needs_plus=True,
    ),
}
# Each task besides the weather has one of each, named `<task>` and `<task>_rollout`.
TASK_TABLE = ReportDefinition(
    "tables.vrmse:build_vrmse_table",
    "VRMSE as The Well defines it, after one step and along a rollout, beside any values of the paper.",
    needs_rivals=False,
)
TASK_FIGURE = ReportDefinition(
    "figures.rollout:draw_rollout",
    "Truth, forecast and error along the first test trajectory, and the mean VRMSE of all by step.",
    needs_rivals=False,
)
