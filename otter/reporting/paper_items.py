"""The paper's 2 tables and 28 figures, in its order. Each is a target, and a page of reproduction.pdf."""

from functools import partial

from otter.config.tasks import ACOUSTICS
from otter.core.cases import MAP_CASES
from otter.reporting.catalogue import FIGURES, TABLES, ReportDefinition

WEATHER_ABLATIONS = (
    *("deep", "wide", "no_dropout", "weight_decay_high", "weight_decay_low", "no_droppath", "more_dropout"),
    *("window_5", "patch_1", "gelu", "cylinder_mask", "fourier_position", "no_rope"),
    *("muon_30", "adamw_35", "adamw_23", "muon_15", "adamw_18", "history_3", "history_2"),
)
ACOUSTIC_ABLATIONS = tuple(
    f"acoustics_{name}"
    for name in (
        *("wide_576", "wide_640", "deep_8", "deep_12", "weight_decay_low", "no_droppath", "no_dropout"),
        *(
            "gelu",
            "adamw_10",
            "muon_5",
            "adamw_5",
            "muon_15",
            "adamw_15",
            "history_4",
            "history_2",
            "no_rope",
        ),
    )
)
# Figure 12, by optimiser and then by rising rate. The last is the CRPS stage itself, with 10 members.
RATE_STUDY = (
    *("crps_adamw_low", "crps_adamw_medium", "crps_adamw_high"),
    *("crps_muon_low", "crps_muon_medium", "crps_10_members"),
)
# Figure 13, from left to right. The sixth is the AdaLN stage itself.
ADALN_STUDY = (*(f"adaln_{index}" for index in range(1, 6)), "adaln_10_members", "adaln_7", "adaln_8")
_FINE_TUNED = ("otter_crps", "otter_ensemble")
_SCRATCH = ("otter_scratch", "otter_scratch_ensemble")
_ADALN = ("otter_adaln", "otter_adaln_ensemble")
_XL = ("otter_xl_crps", "otter_xl_ensemble")

_compare = partial(ReportDefinition, uses_reference=True)
_compare_ensembles = partial(_compare, accepts="ensembles")
_ablate = partial(ReportDefinition, accepts="ablations", needs_rivals=False)
_ablate_acoustics = partial(_ablate, task=ACOUSTICS, default=ACOUSTIC_ABLATIONS)
_compare_deterministic = partial(_compare, default=("otter", "otter_xl"), shows_released=True)
_draw_stages = partial(
    _compare_ensembles,
    "figures.stages:draw_stages",
    "Each bar is as long as its stage's cost, and gives the CRPS gain over days 1 to 10 after that stage.",
    shows_stages=True,
)
_draw_crps_gain = partial(
    _compare_ensembles,
    "figures.leads:draw_crps_gain",
    "Fair CRPS gain by lead for each headline variable, and its mean over them.",
)
_draw_calibration = partial(
    _compare_ensembles,
    "figures.leads:draw_calibration",
    "Spread/skill by lead for each headline variable. A calibrated ensemble is at 1.",
)

PAPER_ITEMS = {
    "figure_1": FIGURES["pareto"]._replace(title="Skill against training cost", listing="pareto"),
    "figure_2": ReportDefinition(
        "figures.architecture:draw_architecture",
        "The network, as this config defines it.",
        "runs",
        title="The architecture",
        default=("base",),
        needs_rivals=False,
        shows_model=True,
    ),
    "figure_3": _ablate(
        "figures.ablations:draw_weather_ablations",
        "RMSE gain over the base model from 6 to 24 h, before rollout fine-tuning, and relative cost.",
        title="Ablations",
        default=tuple(name for name in WEATHER_ABLATIONS if name != "patch_1"),
    ),
    "figure_4": _compare_ensembles(
        "figures.bars:draw_variants",
        "Fair CRPS gain and spread/skill over days 1 to 10, with each system's training cost.",
        title="Probabilistic training strategies",
        default=(*_FINE_TUNED, "otter_seed_ensemble", *_SCRATCH, *_ADALN),
    ),
    "figure_5": _compare_ensembles(
        "figures.bars:draw_variants",
        "Fair CRPS gain and spread/skill over days 1 to 10, with each system's training cost.",
        title="Otter against Otter-XL, as ensembles",
        default=(*_FINE_TUNED, *_XL),
    ),
    "figure_6": _ablate_acoustics(
        "figures.ablations:draw_one_step_ablations",
        "Reduction of the one-step VRMSE against the base model, and relative cost.",
        title="Acoustic ablations, one step",
    ),
    "table_1": _compare_deterministic(
        "tables.skill:build_comparison_table",
        "Architecture, resolution, size, training cost and RMSE gain over 24 to 72 h.",
        title="Deterministic models",
    ),
    "figure_7": _draw_stages(title="The stages of Otter CRPS", default=("otter_ensemble",)),
    "figure_8": _draw_stages(title="The stages from scratch", default=("otter_scratch_ensemble",)),
    "table_2": _ablate(
        "tables.ablation:build_grouped_table",
        "Relative cost and RMSE gain at 24 h against the base model, before rollout fine-tuning.",
        title="Ablations at 24 h",
        default=WEATHER_ABLATIONS,
    ),
    "figure_9": _compare_deterministic(
        "figures.leads:draw_rmse_gain",
        "RMSE gain by lead for each headline variable, and its mean over them.",
        title="RMSE gain by lead",
    ),
    "figure_10": _compare_deterministic(
        "figures.leads:draw_rmse_values", "RMSE by lead for each headline variable.", title="RMSE by lead"
    ),
    "figure_11": ReportDefinition(
        "figures.members:draw_member_counts",
        "Fair CRPS of one model by lead, as the mean over the headline variables in z-scores.",
        "ensembles",
        title="CRPS with 5, 10 and 50 members",
        default=("otter_crps", "otter_crps_10_members", "otter_crps_50_members"),
        needs_rivals=False,
    ),
    "figure_12": _compare_ensembles(
        "figures.bars:draw_rate_study",
        "Fair CRPS gain and spread/skill over days 1 to 3, before rollout fine-tuning.",
        title="The CRPS stage's optimiser and rate",
        default=RATE_STUDY,
    ),
    "figure_13": _compare_ensembles(
        "figures.bars:draw_adaln_study",
        "Fair CRPS gain and spread/skill over days 1 to 3, before rollout fine-tuning.",
        title="AdaLN's settings",
        default=ADALN_STUDY,
    ),
    "figure_14": _draw_crps_gain(
        title="CRPS gain: fine-tuned and from scratch", default=_FINE_TUNED + _SCRATCH
    ),
    "figure_15": _draw_calibration(
        title="Spread/skill: fine-tuned and from scratch", default=_FINE_TUNED + _SCRATCH
    ),
    "figure_16": _draw_crps_gain(
        title="CRPS gain: Otter and XL", default=_FINE_TUNED + _XL, shows_released=True
    ),
    "figure_17": _draw_calibration(
        title="Spread/skill: Otter and XL", default=_FINE_TUNED + _XL, shows_released=True
    ),
    **{
        f"figure_{18 + index}": ReportDefinition(
            "figures.maps:draw_case",
            "Forecast, truth and their difference. An ensemble is shown as its mean and two members.",
            title=f"Maps of {case.variable}",
            default=("otter", "otter_crps", "otter_scratch"),
            accepts="trained",
            needs_rivals=False,
            case=index,
        )
        for index, case in enumerate(MAP_CASES)
    },
    "figure_27": _ablate_acoustics(
        "figures.ablations:draw_rollout_ablations",
        "Reduction of the VRMSE along a whole rollout against the base model, and relative cost.",
        title="Acoustic ablations, rollout",
    ),
    "figure_28": ReportDefinition(
        "figures.rollout:draw_trajectory",
        "Truth, prediction and error of each channel along the first test trajectory.",
        title="An acoustic trajectory",
        default=(ACOUSTICS,),
        needs_rivals=False,
        task=ACOUSTICS,
    ),
}
ALL_TABLES = TABLES | {name: item for name, item in PAPER_ITEMS.items() if name.startswith("table")}
ALL_FIGURES = FIGURES | {name: item for name, item in PAPER_ITEMS.items() if name.startswith("figure")}
