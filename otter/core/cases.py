"""The forecasts that the paper's Figures 18 to 26 show, and the files that store them for a system."""

from otter.core.jobs import ForecastCase

CASES_FILE, CASES_FORMAT = "cases.json", 1
# `fields` is (case, the truth, the ensemble mean and then any members, H, W); `land` is (0 or 1, H, W).
CASE_FIELDS_FILE = "cases.npz"
MAP_CASES = tuple(
    ForecastCase(variable=variable, lead_hours=lead_hours, start=f"2020-{start}:00")
    for variable, lead_hours, start in (
        ("Q700", 12, "02-03T00"),
        ("MSLP", 72, "08-05T00"),
        ("T2m", 240, "09-21T12"),
        ("T850", 12, "06-07T12"),
        ("U10", 72, "10-28T12"),
        ("U850", 240, "05-04T00"),
        ("V10", 12, "09-29T12"),
        ("V850", 72, "12-18T12"),
        ("Z500", 240, "02-25T12"),
    )
)
