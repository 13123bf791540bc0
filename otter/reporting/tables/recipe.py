"""The table that compares recipes: cost, and error over all channels, averaged over seeds."""

from collections.abc import Sequence

import numpy as np

from otter.reporting.results import Results, get_recipe
from otter.reporting.system import Scores
from otter.reporting.tables.formats import Pattern, Row, Table

LEAD_HOURS = (24, 72, 120)
SPREAD_HOURS = (24, 48, 72, 96, 120)


@np.errstate(divide="ignore")
def _compute_errors(seeds: Sequence[Scores], metric: str, hours: float) -> np.ndarray:
    """Return each seed's geometric mean of `metric` over all channels, in physical units."""
    return np.array([np.exp(np.log(s.pivot_by_channel(metric)[hours].to_numpy()).mean()) for s in seeds])


def _summarise_seeds(name: str, values: np.ndarray) -> Row:
    return {name: values.mean(), f"{name}_std": values.std(ddof=1) if len(values) > 1 else None}


def _average_flops(seeds: Sequence[Scores]) -> float | None:
    flops = [seed.cost.flops for seed in seeds if seed.cost.flops is not None]
    return float(np.mean(flops)) if len(flops) == len(seeds) else None


def _build_patterns(name: str) -> Pattern:
    value, ratio = f"{{{name}:#.4g}}", f"{{{name}_ratio:.3f}}"
    absolute = f"{value} ± {{{name}_std:.4f}} ({ratio})", f"{value} ({ratio})"
    return *absolute, f"{ratio} ± {{{name}_ratio_std:.3f}}", ratio


def build_recipe_table(results: Results) -> Table:
    groups = [[results.systems[name] for name in seeds] for seeds in results.job.seeds.values()]
    ensembles = [seeds for seeds in groups if seeds[0].members > 1]
    leads = [hours for hours in LEAD_HOURS if hours in results.primary.lead_hours]
    # The geometric mean in z-scores is that of the errors divided by that of the standard deviations.
    stds = (system.record["std"] for system in results.systems.values() if "std" in system.record)
    scale = next((np.exp(np.log(std).mean()) for std in stds), None)
    rows = []
    for seeds in groups:
        system, flops, first_flops = seeds[0], _average_flops(seeds), _average_flops(groups[0])
        row = {
            "system": system.name,
            "label": system.label,
            "source": results.describe_source(system),
            "recipe": get_recipe(system),
            "seeds": len(seeds),
            "members": system.members,
            "tflop": flops and flops / 1e12,
            "flops_ratio": flops and first_flops and flops / first_flops,
        }
        for metric, peers in (("rmse", groups), ("crps", ensembles)):
            for hours in leads if seeds in peers else ():
                name, errors = f"{metric}_{hours}h", _compute_errors(seeds, metric, hours)
                row |= _summarise_seeds(name, errors / scale) if scale else {}
                reference_error = _compute_errors(peers[0], metric, hours).mean()
                row |= _summarise_seeds(f"{name}_ratio", errors / reference_error)
        if seeds in ensembles and (days := [hours for hours in SPREAD_HOURS if hours in system.lead_hours]):
            by_day = np.mean([seed.pivot_by_channel("spread_skill")[days] for seed in seeds], (0, 1))
            row |= {"spread_skill_lowest": by_day.min(), "spread_skill_highest": by_day.max()}
        rows.append(row)
    columns: dict[str, Pattern] = {
        "Model": "{label}",
        "Seeds": "{seeds:d}",
        "TFLOP": "{tflop:.4g}",
        "Relative FLOPs": "{flops_ratio:.2f}",
        **{f"{m.upper()} at {h} h": _build_patterns(f"{m}_{h}h") for m in ("rmse", "crps") for h in leads},
        "Spread/skill": "{spread_skill_lowest:.2f} to {spread_skill_highest:.2f}",
    }
    references = groups[0][0].label + (f" (for the CRPS, {ensembles[0][0].label})" if ensembles else "")
    units = f"They are relative to {references}, as these scores hold no standard deviations for z-scores."
    units = f"They are in z-scores, and in brackets relative to {references}." if scale else units
    notes = [
        results.provenance_note,
        "Errors are global, on the test period, and the geometric mean over all "
        f"{len(results.primary.record['channels'])} channels. {units} "
        "Each is the mean over seeds ± their standard deviation.",
        "FLOPs count the training steps of all the runs that made the weights.",
    ]
    if ensembles:
        last_day = min(5, results.primary.lead_hours[-1] // 24)
        notes.append(
            "An ensemble's RMSE is its mean's. Spread/skill is the mean over channels and seeds: its lowest "
            f"and highest value over the whole days up to day {last_day:g}."
        )
    return Table("Recipes", rows, columns, notes)
