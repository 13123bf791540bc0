"""CRPS gain and spread/skill as bars: the paper's Figures 4, 5, 12 and 13."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from otter.core.run_directory import FORMAT, SETTINGS_FILE
from otter.reporting.figures import comparison
from otter.reporting.figures.bar_panel import draw_bars, wrap_label
from otter.reporting.figures.chart import PAPER, RUN, Chart
from otter.reporting.figures.layout import add_footnote, add_legend, create_figure
from otter.reporting.figures.style import DARK
from otter.reporting.figures.text import escape_label, format_rate
from otter.reporting.gains import summarise_gain
from otter.reporting.reported import load_reported
from otter.reporting.results import Results
from otter.reporting.rivals import IFS_LABELS
from otter.reporting.system import Scores
from otter.reporting.tables.formats import Row
from otter.runtime.files import read_record

OPTIMISER_LABELS = {"adamw": "AdamW", "muon": "Muon"}
Hours = tuple[float, float]


def _build_run_row(results: Results, system: Scores, hours: Hours) -> Row:
    reference = results.get_reference("crps")
    last_hours = min(hours[1], *(s.lead_hours[-1] for s in (system, reference or system)))
    return comparison.build_run_row(results, system) | {
        "reference": results.name_reference("crps", reference),
        "first_lead_hours": hours[0],
        "last_lead_hours": last_hours // 24 * 24,
        **summarise_gain(results.compute_system_gain("crps", system, hours)),
        "spread_skill": results.compute_spread_skill(system, hours),
    }


def _build_paper_row(name: str, label: str, hours: Hours, gain: float, spread_skill: float | None) -> Row:
    row = comparison.build_paper_row(name, label) | {"reference": IFS_LABELS["crps"]}
    row |= {"first_lead_hours": hours[0], "last_lead_hours": hours[1]}
    return row | {"gain": gain, "spread_skill": spread_skill}


def _draw_chart(results: Results, rows: list[Row], mismatch: str | None, note: str, is_study: bool) -> Chart:
    """Draw each block of `rows` as a panel of gains beside a panel of spread/skill."""
    figure = create_figure((2.7 if is_study else 3.0) * (2 if mismatch else 1) + 1.0)
    for sources, block in comparison.add_blocks(figure, not mismatch, results.simulated).items():
        selected = [row for row in rows if row["source"] in sources]
        labels = {
            row["system"]: "\n".join(wrap_label(part, 7) for part in row["label"].split(", "))
            if is_study
            else escape_label(textwrap.fill(row["label"], 30))
            for row in selected
        }
        gains, ratios = block.subplots(1, 2, subplot_kw={"facecolor": comparison.get_background(sources)})
        draw_bars(gains, selected, "gain", "z.2f" if is_study else "z.1f", labels, has_costs=not is_study)
        draw_bars(
            ratios, selected, "spread_skill", ".3f" if results.job.name == "figure_13" else ".2f", labels
        )
        first_day = selected[0]["first_lead_hours"] / 24
        days = f"days {first_day:g}-{max(row['last_lead_hours'] for row in selected) / 24:g}"
        gains.set_ylabel(f"CRPS gain (%), {days},\nover {escape_label(selected[0]['reference'])}")
        ratios.axhline(1, color=DARK, linewidth=0.8, linestyle="--")
        ratios.set(ylabel="Spread/skill", ylim=(0, max(1.08, ratios.get_ylim()[1])))
        for text in () if is_study else (*gains.get_xticklabels(), *ratios.get_xticklabels()):
            text.set(rotation=35, ha="right", rotation_mode="anchor")
    add_legend(figure, figure.axes)
    intervals = f"Black lines: 95 % intervals over starts.{results.interval_warning}"
    add_footnote(
        figure, results, f"{note} {intervals} {comparison.describe_comparison(mismatch, results.selected)}"
    )
    return Chart(figure, rows)


def draw_variants(results: Results) -> Chart:
    paper, systems = load_reported(), results.selected
    hours = paper.gain_hours["crps"]
    rows = [
        _build_paper_row(name, model.label, hours, model.gain, model.spread_skill)
        | {"cost": model.a100_days, "cost_unit": comparison.A100_DAYS}
        for name in comparison.list_paper_systems(results.job.name)
        if (model := paper.find_model(name))
    ]
    costs, unit = comparison.convert_costs([system.cost for system in systems])
    rows += [
        _build_run_row(results, system, results.get_gain_hours("crps")) | {"cost": cost, "cost_unit": unit}
        for system, cost in zip(systems, costs)
    ]
    mismatch = comparison.find_crps_gain_mismatch(results, systems)
    note = "In italics: the training cost, with all earlier stages."
    note += f" {results.describe_costs(systems)}" * (unit == comparison.A100_DAYS)
    return _draw_chart(results, rows, mismatch, note, is_study=False)


def _read_settings(system: Scores) -> dict[str, Any]:
    return read_record(system.directory / "runs" / system.record["lineage"][-1] / SETTINGS_FILE, FORMAT)


def _build_study_rows(results: Results, format_settings: Callable[[Mapping[str, Any]], str]) -> list[Row]:
    """Return the paper's rows, then this run's, labelled with the settings that they were trained with."""
    hours, study = load_reported().study_hours, load_reported().studies[results.job.name]
    rows = [
        _build_paper_row(name, result.label.removeprefix("AdaLN "), hours, result.gain, result.spread_skill)
        for name, result in study.items()
    ]
    for system in results.selected:
        has_settings = system.name in study and system.runs and not system.is_imported
        label = format_settings(_read_settings(system)) if has_settings else system.label
        rows.append(_build_run_row(results, system, hours) | {"label": label})
    return rows


def _draw_study(results: Results, rows: list[Row], note: str) -> Chart:
    mismatch = (
        comparison.find_reference_mismatch(results, "crps")
        or comparison.find_lead_mismatch(results.selected, load_reported().study_hours[1])
        or comparison.find_settings_mismatch(results.selected)
    )
    note += " The axes start at 0; the paper's are truncated, which exaggerates the differences."
    return _draw_chart(results, rows, mismatch, note, is_study=True)


def _format_rate_settings(settings: Mapping[str, Any]) -> str:
    training = settings["training"]
    optimiser = OPTIMISER_LABELS.get(training["optimiser"], training["optimiser"])
    return f"{optimiser}, {format_rate(training['learning_rate'])}"


def draw_rate_study(results: Results) -> Chart:
    rows = _build_study_rows(results, _format_rate_settings)
    # The optimisers at one of the paper's rates are adjacent.
    groups = {row["system"]: row["label"].split(", ")[1] for row in rows if row["source"] == PAPER}
    rates = [*dict.fromkeys(groups.values()), None]
    rows = [row | {"group": rates.index(groups.get(row["system"]))} for row in rows]
    rows.sort(key=lambda row: (row["source"] == RUN, row["group"]))
    return _draw_study(results, rows, "Labels: the optimiser and its peak learning rate.")


def _format_adaln_settings(settings: Mapping[str, Any]) -> str:
    training = settings["training"]
    branch = training.get("noise_branch") or training
    rates = ", ".join(format_rate(group["learning_rate"]) for group in (training, branch))
    return f"{settings['model']['noise_channels']}, {rates}, {branch['weight_decay']:g}"


def draw_adaln_study(results: Results) -> Chart:
    note = "Labels: noise channels, the backbone's rate, the noise branch's rate, and its weight decay."
    return _draw_study(results, _build_study_rows(results, _format_adaln_settings), note)
