"""Inputs and calls shared by the scoring tests."""

import numpy as np
import pandas as pd
import torch
import xarray as xr
from typer.testing import CliRunner

from otter.cli import app

CPU = torch.device("cpu")
LEAD = "prediction_timedelta"


def create_lagged_forecast(truth, start_slice, lead_hours):
    """Return a forecast whose three members are `truth` one, two and three days before the valid time."""
    starts, leads = truth["time"][start_slice], xr.DataArray(pd.to_timedelta(lead_hours, "h"), dims=LEAD)
    valid = (starts + leads).rename(time="start").drop_vars("start")
    members = [truth.sel(time=valid - np.timedelta64(days, "D")).drop_vars("time") for days in (1, 2, 3)]
    fields = xr.concat(members, "realization").rename(start="time")
    return fields.assign_coords({"time": starts.values, LEAD: leads.values, "realization": [0, 1, 2]})


def index_scores(table):
    """Return the values of a metrics `table`, indexed by its other columns. Surface fields have level 0."""
    table = table.astype({"level": float}).fillna({"level": 0})
    return table.set_index(["metric", "variable", "level", "region", "lead_hours"])["value"].sort_index()


def run_score(directory, forecast, truth, *options):
    """Run `otter score` and return the indexed metrics. Datasets are written to netCDF first."""
    arguments = ["score", "--out", directory / "metrics.csv"]
    for name, source in (("forecast", forecast), ("truth", truth)):
        if isinstance(source, xr.Dataset):
            source.to_netcdf(directory / f"{name}.nc")
            source = directory / f"{name}.nc"
        arguments += [f"--{name}", source]
    CliRunner().invoke(app, list(map(str, [*arguments, *options])), catch_exceptions=False)
    return index_scores(pd.read_csv(directory / "metrics.csv"))
