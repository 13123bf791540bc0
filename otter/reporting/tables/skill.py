"""The tables of deterministic and probabilistic skill. Columns that begin with `paper_` are the paper's."""

from functools import partial

from otter.reporting.gains import (
    Cell,
    Curves,
    average_days,
    compute_matched_gain,
    get_estimate,
    select_cells,
    summarise_gain,
)
from otter.reporting.reported import ReportedModel, load_reported
from otter.reporting.results import MAX_LISTED_NAMES, Results, get_recipe
from otter.reporting.rivals import (
    IFS_LABELS,
    PUBLISHED_SOURCE,
    REFERENCES,
    compute_published_gain,
    get_rival_label,
)
from otter.reporting.system import Scores
from otter.reporting.tables.formats import INTERVAL, Pattern, Row, Table


def _average_days(results: Results, curves: Curves) -> float | None:
    return average_days(curves, results.get_gain_hours("crps"))


def _name_brier_column(quantile: float) -> str:
    return f"brier_{quantile:g}".replace(".", "_")


def _find_shared_cells(results: Results, metric: str) -> dict[str, set[Cell]]:
    """Return, for each reference's name, the cells that all the models compared with it have."""
    reference = results.get_reference(metric)
    systems = [results.primary, *filter(None, (*results.selected, reference))]
    groups = {results.name_reference(metric, reference): [s.compute_curves("rmse") for s in systems]}
    for curves in results.get_published(metric).values():
        groups.setdefault(IFS_LABELS[metric], []).append(curves)
    select_gain_cells = partial(results.select_gain_cells, metric)
    return {name: set.intersection(*map(select_gain_cells, group)) for name, group in groups.items()}


def _describe_gaps(cells: set[Cell]) -> str:
    """Name the combinations of the variables and leads of `cells` that are not among them."""
    gaps = sorted({(variable, hours) for variable, _ in cells for _, hours in cells} - cells)
    names = ", ".join(f"{variable} at {hours:g} h" for variable, hours in gaps[:MAX_LISTED_NAMES])
    return names + f" and {len(gaps) - MAX_LISTED_NAMES} more" * (len(gaps) > MAX_LISTED_NAMES)


def build_skill_rows(results: Results, metric: str, systems: list[Scores]) -> list[Row]:
    """Return rows for `systems`, the rivals with published scores, and the paper's other models."""
    paper, published = load_reported().get_models(metric), results.get_published(metric)
    ifs, reference = IFS_LABELS[metric], results.get_reference(metric)
    name, shared = results.name_reference(metric, reference), _find_shared_cells(results, metric)

    def compare_curves(model: Curves, control: Curves, common: set[Cell]) -> Row:
        cells, compute_gain = results.select_gain_cells(metric, model), partial(compute_matched_gain, metric)
        return summarise_gain(results.compute_gain(metric, model, control)) | {
            "gain_like_for_like": get_estimate(compute_gain(model, control, common)),
            "gain_matched_leads": get_estimate(compute_gain(model, control, cells)),
            "gain_24h": get_estimate(compute_gain(model, control, select_cells(model, (24, 24)))),
            "variables": len({name for name, _ in cells}),
            "leads": len({hours for _, hours in cells}),
        }

    rows: list[tuple[Row, ReportedModel | None]] = []
    row: Row
    # The Brier score is not a ratio, so it is comparable only on the same leads and variables.
    brier_cells = set.intersection(*(set(s.compute_curves("rmse")) for s in (results.primary, *systems)))
    for system in systems:
        curves, source = system.compute_curves(metric), results.describe_source(system)
        row = {"system": system.name, "label": system.label, "source": source, "reference": name}
        row |= compare_curves(*results.pair_curves(metric, system, reference), shared[name])
        row["members"] = system.members
        if metric == "crps":
            row["spread_skill"] = results.compute_spread_skill(system)
            for quantile in system.record.get("quantiles", ()):
                brier = system.compute_curves(f"debiased_brier_{quantile:g}")
                row[_name_brier_column(quantile)] = _average_days(results, {c: brier[c] for c in brier_cells})
        row |= {} if system.is_baseline else system.cost.to_columns()
        row |= {"recipe": get_recipe(system)} if system.runs else {}
        row |= {f"{metric}_24h_{v}": get_estimate(curves.get((v, 24))) for v in system.headline}
        rows.append((row, next((m for m in paper if m.system == system.name and not system.is_stored), None)))
    for rival, curves in published.items():
        label = get_rival_label(metric, rival)
        row = {"system": rival, "label": label, "source": PUBLISHED_SOURCE, "reference": ifs}
        row |= compare_curves(curves, published[REFERENCES[metric]], shared[ifs])
        if metric == "crps":
            row["spread_skill"] = _average_days(results, results.get_published("spread_skill").get(rival, {}))
        rows.append((row, next((model for model in paper if model.published == rival), None)))
    for model in paper:
        if all(model is not listed for _, listed in rows):
            row = {"system": model.system or model.published, "label": model.label, "source": "paper only"}
            rows.append((row, model))
    fields = {"gain", "a100_days", "gain_24h" if metric == "rmse" else "spread_skill"}
    return [row | {f"paper_{f}": getattr(model, f, None) for f in sorted(fields)} for row, model in rows]


def _build_skill_table(results: Results, metric: str, title: str, formula: str, columns: Row) -> Table:
    ifs, reason = IFS_LABELS[metric], results.find_rival_mismatch(metric)
    notes = [results.provenance_note, f"{formula} This run's leads: {results.describe_leads(metric)}."]
    if reference := results.named_reference:
        name = results.name_reference(metric, reference)
        notes.append(f"This run is measured against {name} (report.reference).")
    elif reason:
        notes.append(
            f"This run is measured against persistence and does not compare with the paper: {reason}."
        )
    if results.get_published(metric) and results.rivals:
        notes.append(
            f"Published scores are at {results.rivals.grid} in {results.rivals.year}, against ERA5. Only the "
            f"{metric.upper()} of {ifs} is against its own analysis."
        )
    for rival, curves in results.get_published(metric).items():
        if gaps := _describe_gaps(results.select_gain_cells(metric, curves)):
            notes.append(f"{get_rival_label(metric, rival)} lacks {gaps}, which both sides of a gain omit.")
    for name, cells in _find_shared_cells(results, metric).items():
        variables, hours = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
        leads = ", ".join(f"{h:g}" for h in hours)
        shared = f"{', '.join(map(str, variables))} at {leads} h" if cells else "nothing"
        shared += f", except {gaps}" if (gaps := _describe_gaps(cells)) else ""
        notes.append(f"Like for like, against {name}, is what all those rows have: {shared}.")
    notes.append(results.describe_interval(paired=bool(results.get_reference(metric))))
    notes.append(results.describe_costs(results.selected))
    all_columns = {
        "Model": "{label}",
        "Source": "{source}",
        "Against": "{reference}",
        "Gain (%)": "{gain:z.2f}",
        "95 % interval": INTERVAL,
        "Like for like (%)": "{gain_like_for_like:z.2f}",
        **{heading: pattern for heading, pattern in columns.items() if "paper_" not in pattern},
        "Device time": "{device_time:s}",
        "A100-days": "{a100_days:.3g}",
        f"Paper: gain over {ifs} (%)": "{paper_gain:.2f}",
        **{heading: pattern for heading, pattern in columns.items() if "paper_" in pattern},
        "Paper: A100-days": "{paper_a100_days:g}",
    }
    rows = build_skill_rows(results, metric, results.selected)
    return Table(title, rows, all_columns, list(filter(None, notes)))


def build_deterministic_table(results: Results) -> Table:
    formula = (
        "Gain: each variable's mean RMSE over the leads against the reference's, averaged over variables."
    )
    columns = {"At 24 h (%)": "{gain_24h:z.2f}", "Paper: at 24 h (%)": "{paper_gain_24h:.1f}"}
    return _build_skill_table(results, "rmse", "Deterministic skill", formula, columns)


def build_probabilistic_table(results: Results) -> Table:
    formula = (
        "Gain: fair CRPS against the reference's, averaged over variables and whole days, as is spread/skill."
    )
    quantiles = sorted({q for system in results.selected for q in system.record.get("quantiles", ())})
    columns = {
        "Members": "{members:d}",
        "Spread/skill": "{spread_skill:.2f}",
        **{f"Brier, {100 * q:g} %": f"{{{_name_brier_column(q)}:.4f}}" for q in quantiles},
        "Paper: spread/skill": "{paper_spread_skill:.2f}",
    }
    if quantiles:
        formula += (
            " So is the Brier score of exceeding each quantile of the climate, debiased for the number of "
            "members, on the variables and days that all rows have; lower is better."
        )
    return _build_skill_table(results, "crps", "Probabilistic skill", formula, columns)


def _get_resolution_group(model: ReportedModel) -> str:
    if model.published == REFERENCES["rmse"]:
        return "Numerical"
    return "Finer than 1°" if model.degrees and model.degrees < 1 else "1° or coarser"


def _format_count(count: float | None) -> str | None:
    return (f"{count / 1e9:.3g} B" if count >= 1e9 else f"{count / 1e6:.3g} M") if count else None


def build_comparison_table(results: Results) -> Table:
    """Return the paper's Table 1. This run shares a row with the paper only if their gains compare."""
    paper, ifs, reference = load_reported(), IFS_LABELS["rmse"], results.get_reference("rmse")
    mismatch = results.find_gain_mismatch("rmse") or results.find_rival_mismatch("rmse")
    mismatch = mismatch or ("its gains are measured from report.reference" if reference else None)
    keys = (
        "system",
        "label",
        "source",
        "reference",
        "gain",
        "gain_low",
        "gain_high",
        "a100_days",
        "device_time",
    )
    run_rows = {}
    for system, row in zip(results.selected, build_skill_rows(results, "rmse", results.selected)):
        count = None if system.is_baseline else system.cost.parameter_count
        run_rows[system.name] = {key: row.get(key) for key in keys} | {"parameters": count}
    rows: list[Row] = []
    for model in paper.deterministic:
        row = {"group": _get_resolution_group(model), "system": model.system or model.published}
        row |= {"label": model.label, "source": "paper only"}
        if model.published:
            gain = compute_published_gain("rmse", model.published, paper.gain_hours["rmse"])
            row |= {"source": PUBLISHED_SOURCE, "reference": ifs, "recomputed_gain": gain}
        elif model.system in run_rows and not mismatch and not results.systems[model.system].paper_mismatch:
            row |= run_rows.pop(model.system)
        fields = ("architecture", "degrees", "parameters", "a100_days", "gain")
        rows.append(row | {f"paper_{field}": getattr(model, field) for field in fields})
    group = f"{results.source.capitalize()}, against {results.name_reference('rmse', reference)}"
    rows += [{"group": group} | row for row in run_rows.values()]
    for row in rows:
        row |= {f"{key}_text": _format_count(row.get(key)) for key in ("parameters", "paper_parameters")}
    columns: dict[str, Pattern] = {
        "Group": "{group}",
        "Model": "{label}",
        "Architecture": "{paper_architecture}",
        "Resolution": "{paper_degrees:g}°",
        "Paper: parameters": "{paper_parameters_text:s}",
        "Paper: A100-days": "{paper_a100_days:g}",
        "Paper: gain (%)": "{paper_gain:.2f}",
        "Recomputed (%)": "{recomputed_gain:z.2f}",
        "Here: parameters": "{parameters_text:s}",
        "Here: cost": ("{a100_days:.3g} A100-days", "{device_time:s}"),
        "Here: gain (%)": "{gain:z.2f}",
        "95 % interval": INTERVAL,
    }
    first_hours, last_hours = paper.gain_hours["rmse"]
    notes = [
        results.provenance_note,
        f"The paper's gain is in RMSE over {ifs}, {first_hours}-{last_hours} h. The rivals' gains are "
        "recomputed from WeatherBench 2's published scores.",
        f"This run's leads: {results.describe_leads('rmse')}.",
        f"This run does not compare with the paper: {mismatch}." if mismatch else "",
        *(
            f"{system.label} has its own row, since {system.paper_mismatch}."
            for system in results.selected
            if system.paper_mismatch and not mismatch
        ),
        results.describe_interval(paired=bool(reference)),
        results.describe_costs(results.selected),
    ]
    return Table("Deterministic models", rows, columns, list(filter(None, notes)), is_grouped=True)
