"""One forecast and its truth, written in random layouts, always give the scores of the standard layout."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import otter
from otter.runtime.errors import OtterError
from tests.data.samples import LATITUDE, LONGITUDE, MSL, STEP, save_dataset, write_grib
from tests.evaluation.scoring import index_scores

GRAVITY, HOUR = 9.80665, np.timedelta64(1, "h")
TIMES = np.datetime64("2020-02-28", "ns") + STEP * np.arange(7)
NAMES = {MSL: ["msl", "MSL", "slp", "psl"], "geopotential": ["z", "Z"], "temperature": ["t", "ta", "air"]}
OTHER_UNITS = {
    MSL: [("hPa", 0.01, 0), ("newton / meter ** 2", 1, 0)],
    "geopotential": [("gpm", 1 / GRAVITY, 0), ("meter ** 2 / second ** 2", 1, 0)],
    "temperature": [("degC", 1, -273.15), ("degree_Fahrenheit", 1.8, -459.67)],
}


TIME_FORMS = (
    *("start and lead", "all three", "cf", "graphcast", "valid and lead"),
    *("date and time", "starts along sample", "a file a lead", "bad"),
)


def create_fields(seed, **axes):
    random = np.random.default_rng(seed)
    data = xr.Dataset(coords=axes | {"level": [500, 850], "latitude": LATITUDE, "longitude": LONGITUDE})

    def draw_noise(*extra_dims):
        dims = [*axes, *extra_dims, "latitude", "longitude"]
        return xr.DataArray(random.standard_normal([data.sizes[dim] for dim in dims]), dims=dims)

    data[MSL] = 101_000 + 900 * draw_noise()
    data["geopotential"] = xr.DataArray([55_000, 14_000], dims="level") + 500 * draw_noise("level")
    data["temperature"] = 260 + 8 * draw_noise("level")
    return data


FORECAST = create_fields(0, start=TIMES[[0, 2]], lead=STEP * np.array([1, 2, 4]), member=[0, 1, 2])
TRUTH = create_fields(1, time=TIMES)


def compute_scores(forecast, truth):
    return index_scores(otter.score(forecast, truth))


@pytest.fixture(scope="module")
def expected_scores():
    table = compute_scores(
        FORECAST.rename(start="time", lead="prediction_timedelta", member="realization"), TRUTH
    )
    error = FORECAST[MSL].mean("member") - TRUTH[MSL].sel(time=FORECAST["start"] + FORECAST["lead"])
    expected = np.sqrt((error.sel(latitude=0) ** 2).mean(["start", "longitude"]))  # the tropics are one row
    np.testing.assert_allclose(table["rmse", MSL, 0, "tropics"], expected, 1e-4)
    return table


class RandomLayoutWriter:
    def __init__(self, seed, directory):
        self.random, self.directory, self.expected_error = np.random.default_rng(seed), directory, None

    def choose(self, *choices):
        return choices[self.random.integers(len(choices))]

    def write(self, data, name):
        data = data.isel(
            {
                dim: self.random.permutation(size)
                for dim, size in data.sizes.items()
                if dim not in ("latitude", "longitude")
            }
        )
        kind = self.choose(".nc", ".nc", ".nc", ".zarr", ".grib")
        (self.directory / name).mkdir()
        if kind == ".grib":
            return write_grib(self.directory / name / "all.grib", *self.iterate_messages(data))
        pieces = [data]
        if split := self.choose(None, "level", "member" if "member" in data.dims else "time"):
            pieces = [data.isel({split: part}) for part in (self.choose(0, [0]), slice(1, None))]
        if "lead" in data.dims:
            form = self.choose(*TIME_FORMS)
            pieces = self.label_members(data, pieces, has_control=split == "member")
            pieces = [piece for dataset in pieces for piece in self.encode_times(dataset, form)]
        else:
            pieces.append(self.mark_fields(data + 1, cell_methods="time: mean"))
        for n, piece in enumerate(pieces):
            save_dataset(self.vary_conventions(piece), self.directory / name / f"{n}{kind}")
        return self.directory / name

    def mark_fields(self, data, **attributes):
        return data.assign({name: array.assign_attrs(attributes) for name, array in data.items()})

    def label_members(self, data, pieces, has_control):
        """Return `pieces` with labels of a random type, and the ensemble's mean or an unnumbered control."""
        if has_control and self.choose(True, False):
            pieces = [data.sel(member=0, drop=True), data.drop_sel(member=0)]
        labels = np.array(self.choose([0, 1, 2], [0.0, 1.0, 2.0], ["00", "01", "02"], ["c00", "p01", "p02"]))
        pieces = [
            piece.assign_coords(
                member=piece["member"].variable.to_base_variable().copy(data=labels[piece["member"].values])
            )
            if "member" in piece.coords
            else piece
            for piece in pieces
        ]
        return pieces + self.choose(
            [], [self.mark_fields(data.mean("member"), cell_methods="realization: mean")]
        )

    def iterate_messages(self, data):
        for name, array in data.items():
            for field in array.stack(
                n=[d for d in array.dims if d not in ("latitude", "longitude")]
            ).transpose("n", ...):
                labels = {key: label.values[()] for key, label in field.coords.items()}
                start = pd.Timestamp(labels.get("start", labels.get("time")))
                keys = {"dataDate": int(f"{start:%Y%m%d}"), "dataTime": 100 * start.hour}
                if "lead" in labels:
                    keys |= {"productDefinitionTemplateNumber": 1, "number": int(labels["member"])}
                    keys["step"] = int(labels["lead"] / HOUR)
                keys |= {"level": int(labels["level"])} if "level" in labels else {}
                rows, keys = field.values[::-1].copy(), keys | {"shortName": NAMES[name][0]}
                if self.choose(True, False):
                    rows[1::2], keys["alternativeRowScanning"] = rows[1::2, ::-1].copy(), 1
                yield rows, keys.copy()
                if keys.pop("number", None) == 0:  # a spread, and a mean over time
                    yield rows + 1, keys | {"productDefinitionTemplateNumber": 2, "derivedForecast": 2}
                    yield rows + 1, keys | {"productDefinitionTemplateNumber": 11, "stepType": "avg"}

    def encode_times(self, data, form):
        """Return `data` as datasets in the time convention `form`."""
        runs = [data.isel(start=n) for n in range(2)]
        runs = [run.assign_coords(valid=run["start"] + run["lead"]) for run in runs]
        match form:
            case "date and time":
                dates = data["start"].values.astype("M8[D]").astype("M8[ns]")
                labels = {"date": ("start", dates), "time": ("start", data["start"].values - dates)}
                return [data.assign_coords(labels).drop_vars("start").rename(lead="step")]
            case "starts along sample":
                data = data.rename(lead="time", start="init_time").swap_dims(init_time="sample")
                return [data.assign_coords(valid_time=data["init_time"] + data["time"])]
            case "a file a lead":
                steps = [data.isel(lead=n) for n in range(3)]
                steps = [step.assign_coords(start=step["start"] + step["lead"]) for step in steps]
                return [step.rename(start="time", lead="forecast_hour") for step in steps]
            case "start and lead":
                hours = ("lead", data["lead"].values / HOUR, {"units": self.choose("hours", "h", "hour")})
                data = self.choose(data, data.assign_coords(lead=hours))
                lead = self.choose("prediction_timedelta", "step", "lead_time")
                return [
                    data.rename(start=self.choose("time", "init_time", "forecast_reference_time"), lead=lead)
                ]
            case "all three":
                return [
                    data.assign_coords(valid_time=data["start"] + data["lead"]).rename(
                        start="time", lead="step"
                    )
                ]
            case "cf":
                names = {"valid": "time", "lead": "forecast_period", "start": "forecast_reference_time"}
                dropped = self.choose([], "start", "lead")
                runs = [run.swap_dims(lead="valid").drop_vars(dropped) for run in runs]
                return [
                    run.rename({old: new for old, new in names.items() if old in run.coords}) for run in runs
                ]
            case "graphcast":
                combined = xr.concat(
                    [run.drop_vars("start") for run in runs], "batch", coords=["valid"], compat="equals"
                )
                return [combined.rename(lead="time", valid="datetime")]
            case "valid and lead":
                return [run.drop_vars("start").rename(valid="valid_time", lead="lead_time") for run in runs]
        self.expected_error = "contradicts itself: the start 'time' plus the lead 'step'"
        return [
            data.assign_coords(valid_time=data["start"] + 2 * data["lead"]).rename(start="time", lead="step")
        ]

    def vary_conventions(self, data):
        """Return `data` with random units, names, axis orders and longitude origin."""
        data, scalar_levels = data.copy(), {}
        for name, others in OTHER_UNITS.items():
            if self.choose(True, False):
                (units, scale, offset), attributes = self.choose(*others), data[name].attrs
                data[name] = (data[name] * scale + offset).assign_attrs(attributes, units=units)
        data = data.rename({name: self.choose(name, *others) for name, others in NAMES.items()})
        match self.choose("hPa", "Pa", "in the name", "a scalar each", "along level"):
            case "hPa":
                data = data.rename(level=self.choose("level", "isobaricInhPa", "pressure_level"))
            case "Pa":
                data = data.assign_coords(level=(100.0 * data["level"]).assign_attrs(units="Pa")).rename(
                    level="plev"
                )
            case form:
                upper = [name for name in data if name not in (MSL, *NAMES[MSL])]
                for name in upper:
                    array = data[name] if data["level"].ndim else data[name].expand_dims("level")
                    for level in array["level"].values:
                        field_name = f"{name}{self.choose('', '_')}{level}"
                        data[field_name] = array.sel(level=level, drop=True)
                        if form == "a scalar each":
                            scalar_levels[field_name] = name, level
                data = data.drop_vars([*upper, "level"])
                if form == "along level":
                    units = ("level", [array.attrs.get("units", "") for array in data.values()])
                    attributes = {
                        k: x for array in data.values() for k, x in array.attrs.items() if k != "units"
                    }
                    stacked = data.to_dataarray("level").assign_coords(units=units).assign_attrs(attributes)
                    data = stacked.to_dataset(name="state")
        if "member" in data.coords:
            names = ["member", "number", "realization", "ensemble", *["sample"] * ("sample" not in data.dims)]
            data = data.rename(member=self.choose(*names))
        data = data.isel(latitude=slice(None, None, self.choose(1, -1)))
        if self.choose(True, False):
            data = data.assign_coords(longitude=(data["longitude"] + 180) % 360 - 180).sortby("longitude")
        if self.choose(True, False, False, False):
            data = data.stack(
                values=self.choose(("latitude", "longitude"), ("longitude", "latitude"))
            ).reset_index("values")
        data = data.rename(self.choose({}, {"latitude": "lat", "longitude": "lon"}))
        data = data.transpose(*self.random.permutation(sorted(data.dims)).tolist())
        shared = [name for name in data.coords if name not in data.dims]
        # As iris writes them: each field names the scalar coordinate of its level.
        for n, (old_name, (name, level)) in enumerate(scalar_levels.items()):
            field, pressure = data[old_name].variable.copy(), f"pressure_{n}"
            field.attrs["standard_name"], field.encoding = (
                name,
                {"coordinates": " ".join([*shared, pressure])},
            )
            data = data.drop_vars(old_name).assign({f"{name}_{n}": field}).assign_coords({pressure: level})
        return data


# Together, these seeds take every branch of every `choose`.
@pytest.mark.parametrize("seed", [3, 4, 5, 6, 9, 11, 17, 21, 42, 43, 48])
def test_every_layout_gives_the_same_scores(tmp_path, expected_scores, seed):
    writer = RandomLayoutWriter(seed, tmp_path)
    files = writer.write(FORECAST, "forecast"), writer.write(TRUTH, "truth")
    if writer.expected_error:
        with pytest.raises(OtterError, match=writer.expected_error):
            compute_scores(*files)
    else:
        # One step of float32 at 101000 Pa is 0.008 Pa.
        pd.testing.assert_series_equal(compute_scores(*files), expected_scores, rtol=2e-4, atol=5e-3)
