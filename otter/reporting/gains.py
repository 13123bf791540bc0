"""Gains in percent over a reference, and the block bootstrap for their intervals."""

from collections.abc import Collection, Iterable

import numpy as np

Cell = tuple[str, float]  # a headline variable and a lead in hours
# Entry 0 of each array is the score. For systems scored here, the rest are its bootstrap replicates.
Curves = dict[Cell, np.ndarray]
MIN_BLOCK_COUNT = 4
MEAN = "mean"  # the variable name of a curve's mean over variables


def select_cells(cells: Iterable[Cell], hours: tuple[float, float], step_hours: float = 0) -> set[Cell]:
    return {(v, h) for v, h in cells if hours[0] <= h <= hours[1] and not (step_hours and h % step_hours)}


@np.errstate(invalid="ignore", divide="ignore")
def compute_rmse_gain(
    model: Curves, reference: Curves, model_cells: Collection[Cell], reference_cells: Collection[Cell]
) -> np.ndarray | None:
    """Return the paper's RMSE gain: the mean over variables of a ratio of means over each side's leads."""

    def average_leads(curves: Curves, cells: Collection[Cell], variable: str) -> np.ndarray:
        return np.mean([curves[cell] for cell in sorted(cells) if cell[0] == variable], 0)

    ratios = [
        average_leads(model, model_cells, name) / average_leads(reference, reference_cells, name)
        for name in sorted({name for name, _ in model_cells} & {name for name, _ in reference_cells})
    ]
    return 100 * (1 - np.mean(ratios, 0)) if ratios else None


@np.errstate(invalid="ignore", divide="ignore")
def compute_crps_gain(model: Curves, reference: Curves, cells: Iterable[Cell]) -> np.ndarray | None:
    """Return the paper's CRPS gain: the mean of one ratio for each of `cells` that both sides have."""
    ratios = [model[cell] / reference[cell] for cell in sorted(cells) if cell in model and cell in reference]
    return 100 * (1 - np.mean(ratios, 0)) if ratios else None


def compute_matched_gain(
    metric: str, model: Curves, reference: Curves, cells: Iterable[Cell]
) -> np.ndarray | None:
    """Return the paper's gain in `metric` on those of `cells` that both sides have."""
    shared = {cell for cell in cells if cell in model and cell in reference}
    if metric == "rmse":
        return compute_rmse_gain(model, reference, shared, shared)
    return compute_crps_gain(model, reference, shared)


def _is_regular(leads: set[float], expected: set[float]) -> bool:
    """Return True if `leads` are `expected`, and are evenly spaced at most a day apart."""
    steps = set(np.diff(sorted(leads)))
    return leads == expected and len(steps) <= 1 and max(steps, default=0) <= 24


def select_gain_cells(metric: str, cells: Iterable[Cell], hours: tuple[float, float]) -> set[Cell]:
    """Return those of `cells` that a gain in `metric` over `hours` averages: for the CRPS, whole days."""
    return select_cells(cells, hours, step_hours=0 if metric == "rmse" else 24)


def compute_paper_gain(
    metric: str, model: Curves, reference: Curves, hours: tuple[float, float]
) -> np.ndarray | None:
    """Return the gain over `hours`, as the paper aggregates it.

    The paper averages each side's RMSE over its own leads, although a daily model has fewer than the IFS.
    That is unbiased only if both sides sample one range evenly. Otherwise both use their common leads.
    """
    sides = [select_gain_cells(metric, curves, hours) for curves in (model, reference)]
    if metric != "rmse":
        return compute_crps_gain(model, reference, sides[0])
    all_leads = [{lead for _, lead in cells} for cells in sides]
    for variable in {name for name, _ in sides[0]}:
        leads = [{lead for name, lead in cells if name == variable} for cells in sides]
        ranges = {(min(side, default=0), max(side, default=0)) for side in leads}
        if len(ranges) > 1 or not all(map(_is_regular, leads, all_leads)):
            unmatched = {(variable, lead) for lead in leads[0] ^ leads[1]}
            sides = [cells - unmatched for cells in sides]
    return compute_rmse_gain(model, reference, *sides)


@np.errstate(invalid="ignore", divide="ignore")
def compute_gain_curves(model: Curves, reference: Curves) -> Curves:
    """Return the gain in each cell that both have, and as `MEAN` its mean at each lead with all variables."""
    curves = {
        cell: 100 * (1 - values / reference[cell]) for cell, values in model.items() if cell in reference
    }
    variables = sorted({name for name, _ in curves})
    for hours in sorted({hours for _, hours in curves}):
        if all((name, hours) in curves for name in variables):
            curves[MEAN, hours] = np.mean([curves[name, hours] for name in variables], 0)
    return curves


def average_days(curves: Curves, hours: tuple[float, float]) -> float | None:
    """Return the mean estimate over all variables and the whole days within `hours`."""
    cells = select_gain_cells("crps", curves, hours)
    return float(np.mean([curves[cell][0] for cell in sorted(cells)])) if cells else None


def compute_bootstrap_weights(starts: np.ndarray, block_days: float, samples: int) -> np.ndarray:
    """Return (1 + samples, N) weights of `starts`: uniform ones, then those of a circular block bootstrap.

    Errors of neighbouring starts are correlated, so whole blocks are sampled. A short test period gets
    shorter blocks, and fewer than MIN_BLOCK_COUNT starts are not resampled.
    """
    count = len(starts)
    weights = np.full((1, count), 1 / count)
    if count < MIN_BLOCK_COUNT:
        return weights
    spacing_days = np.median(np.diff(starts) / np.timedelta64(1, "D"))
    length = int(np.clip(round(block_days / spacing_days), 1, count // MIN_BLOCK_COUNT))
    offsets = np.random.default_rng(0).integers(count, size=(samples, -(-count // length), 1))
    indices = (offsets + np.arange(length)).reshape(samples, -1)[:, :count] % count
    counts = np.bincount((indices + count * np.arange(samples)[:, None]).ravel(), minlength=samples * count)
    return np.vstack([weights, counts.reshape(samples, count) / count])


def summarise_gain(values: np.ndarray | None) -> dict[str, float | None]:
    """Return the table columns for the estimate in `values` and its 95 % interval."""
    low, high = (None, None) if values is None or len(values) == 1 else np.percentile(values[1:], [2.5, 97.5])
    return {"gain": get_estimate(values), "gain_low": low, "gain_high": high}


def summarise_seed_gains(seed_gains: np.ndarray) -> dict[str, float | None]:
    """Return the table columns for the mean of `seed_gains`, which has a row of replicates for each seed.

    With several seeds, the interval adds Student's half-width over seeds to the bootstrap's in quadrature,
    and contains the gain of each seed.
    """
    mean, estimates, seed_count = seed_gains.mean(0), seed_gains[:, 0], len(seed_gains)
    if seed_count == 1:
        return summarise_gain(mean) | {"gain_seed_std": None}
    from scipy.special import stdtrit

    std = estimates.std(ddof=1)
    seed_width = stdtrit(seed_count - 1, 0.975) * std / np.sqrt(seed_count)
    below, above = np.hypot(
        np.percentile(mean[1:] if len(mean) > 1 else mean, [2.5, 97.5]) - mean[0], seed_width
    )
    low, high = min(mean[0] - below, estimates.min()), max(mean[0] + above, estimates.max())
    return {"gain": float(mean[0]), "gain_low": low, "gain_high": high, "gain_seed_std": std}


def get_estimate(values: np.ndarray | None) -> float | None:
    return None if values is None else float(values[0])
