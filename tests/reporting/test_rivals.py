"""Published scores: the paper's gains from the real table, and both input formats."""

import functools
import http.server
import threading

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from otter.config.load import load_config
from otter.reporting.draw import draw
from otter.reporting.results import Results
from otter.reporting.rivals import PUBLISHED_SCORES, Rivals, collect_rivals
from otter.reporting.tables.skill import build_skill_rows
from otter.runtime.errors import OtterError

TABLE = """metric,model,truth,variable,lead_hours,value,units
rmse,hres,hres_t0,Z500,24,42.5,m2 s-2
rmse,hres,era5,Z500,24,47.5,m2 s-2
rmse,pangu,era5,Z500,24,40.25,m2 s-2
"""


def read_scores(tmp_path, source):
    collect_rivals(str(source), "240x121", 2020, load_config("paper").scoring.headline, tmp_path / "out.csv")
    return Rivals.read_csv(tmp_path / "out.csv").scores


def test_the_shipped_scores_are_weatherbench_2s(tmp_path, shared):
    source = shared / "data" / "scores" / "wb2_240x121_2020.csv"
    assert read_scores(tmp_path, "published") == read_scores(tmp_path, source)


def test_the_shipped_scores_follow_the_headline_variables(tmp_path):
    path = tmp_path / "out.csv"
    collect_rivals("published", "240x121", 2020, {"Pressure": "mean_sea_level_pressure"}, path)
    assert Rivals.read_csv(path).scores["rmse"]["hres"]["Pressure", 24] == pytest.approx(60.16, abs=0.01)
    collect_rivals("published", "240x121", 2020, {"VO850": "vorticity_850"}, path)
    assert not any(Rivals.read_csv(path).scores.values())
    with pytest.raises(OtterError, match="the shipped scores are at 240x121 in 2020"):
        collect_rivals("published", "64x32", 2020, {}, path)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["graphcast", "hres"])
def test_a_blank_value_is_rejected_and_an_absent_row_is_omitted_from_both_sides(tmp_path, plan_report, model):
    scores = pd.read_csv(PUBLISHED_SCORES).query("metric == 'rmse' and 24 <= lead_hours <= 72")
    is_cell = scores.eval("variable == 'Z500' and lead_hours == 72")
    blank = scores.assign(value=scores["value"].mask(is_cell & (scores["model"] == model)))
    blank.to_csv(path := tmp_path / "blank.csv", index=False)
    with pytest.raises(OtterError, match=rf"line \d+: the rmse of {model} has no value for Z500 at 72 h"):
        read_scores(tmp_path, path)
    blank.dropna().to_csv(path, index=False)
    means = scores[~is_cell].pivot_table("value", "variable", "model")
    table = draw(plan_report(report={"rivals": str(path)}).jobs["deterministic"])
    gain = next(row["gain"] for row in table.rows if row["system"] == "graphcast")
    assert gain == pytest.approx(100 * (1 - (means["graphcast"] / means["hres"]).mean()))
    assert "lacks Z500 at 72 h" in " ".join(table.notes)


@pytest.mark.slow
def test_the_papers_gains_follow_from_the_published_scores(plan_report):
    report = plan_report(report={"rivals": "published"})
    results = Results(report.jobs["deterministic"])
    single, ensembles = (
        pd.DataFrame(build_skill_rows(results, m, [])).set_index("system") for m in ("rmse", "crps")
    )
    expected = {  # the paper's gain, then with matched leads, then at 24 h
        "graphcast": [16.32, 16.32, 14.63],
        "neuralgcm_hres": [14.61, 14.46, 11.56],
        "fuxi": [14.44, 14.44, 12.44],
        "arches_weather_mx4": [8.86, 8.90, 5.29],
        "stormer_ens_mean": [6.11, 6.13, 0.43],
        "pangu": [5.84, 5.84, 2.80],
        "keisler": [-15.27, -15.27, -35.07],
    }
    for model, gains in expected.items():
        assert [
            round(gain, 2) for gain in single.loc[model, ["gain", "gain_matched_leads", "gain_24h"]]
        ] == gains
    # Like for like is the five upper-air variables, since NeuralGCM has no others.
    for model, values in {"gencast": [7.50, 6.32, 0.95], "astra": [8.17, 6.81, 0.93]}.items():
        assert [
            round(v, 2) for v in ensembles.loc[model, ["gain", "gain_like_for_like", "spread_skill"]]
        ] == values


def test_inverted_spread_skill_is_corrected(tmp_path, shared):
    source = shared / "data" / "scores" / "wb2_240x121_2020.csv"
    pd.read_csv(source).query("metric != 'spread_skill'").to_csv(tmp_path / "raw.csv", index=False)
    computed, expected = (
        read_scores(tmp_path, path)["spread_skill"] for path in (tmp_path / "raw.csv", source)
    )
    assert computed.keys() == expected.keys() and len(computed) == 5
    for model, curves in expected.items():
        np.testing.assert_allclose([computed[model][cell] for cell in curves], list(curves.values()), 2e-4)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n") + ",,,,,,\r\n\r\n",
        TABLE
        + "rmse,pangu,era5,Q700,24,,\nrmse,pangu,era5,Z500,6,NaN,\n",  # a variable and a lead that it lacks
        TABLE.replace(",", ";").replace("lead_hours", " Lead hours"),
        TABLE.replace(",", "\t").replace("Z500", "geopotential_500").replace("pangu", "Pangu "),
    ],
)
def test_csv_dialects_of_spreadsheets_are_read(tmp_path, text):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    assert read_scores(tmp_path, tmp_path / "scores.csv")["rmse"] == {
        "hres": {("Z500", 24): 42.5},
        "pangu": {("Z500", 24): 40.25},
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wb2_64x32_2020.csv", TABLE, "scores at 64x32 in 2020"),
        ("s.csv", TABLE.replace("units", "year").replace("m2 s-2", "2022"), "in 2022"),
        ("s.csv", TABLE.replace("40.25,m2 s-2", "4.1,m"), "line 4: convert Z500 from m"),
        ("s.csv", TABLE.replace("40.25", '"40,25"'), "line 4: value is '40,25'"),
        ("s.csv", TABLE.replace("40.25", "0"), "line 4: .* above 0"),
        (
            "s.csv",
            TABLE.replace("hres_t0", "era5").replace("47.5", "42.5"),
            "no rmse of 'hres' against hres_t0",
        ),
        ("s.csv", TABLE + "rmse,pangu,era5,Z500,24,41,m2 s-2\n", "two values"),
        ("s.csv", TABLE.replace("truth", "against"), "no column truth"),
        ("s.csv", "", "empty"),
        ("s.csv", TABLE.replace("pangu", "pan\x1bgu"), "line 4: the model .* control character"),
        ("s.csv", TABLE.replace("rmse,pangu", "rsme,pangu"), "line 4: there is no metric 'rsme'.*'rmse'"),
        ("s.csv", TABLE.replace("pangu,era5", "pangu,era"), "line 4: there is no truth 'era'"),
        ("s.csv", TABLE.replace("Z500,24,40", "Z5OO,24,40"), "line 4: there is no variable 'Z5OO'"),
        ("s.csv", TABLE.replace("24,40", "-24,40"), "line 4: .* negative"),
        ("s.csv", TABLE.replace("pangu,era5", "pangu,hres_t0"), "pangu against the wrong truth"),
        ("s.csv", TABLE + "spread_skill_as_published,mine,era5,Z500,24,1.1,\n", "of mine may be inverted"),
    ],
)
def test_an_invalid_table_is_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(OtterError, match=message):
        read_scores(tmp_path, tmp_path / name)
    assert not (tmp_path / "out.csv").exists()


def write_result_file(path, metrics):
    """Each value is its level plus a hundredth of its lead, globally, and 9 elsewhere."""
    levels, leads = np.array([850, 500, 700]), np.array([0, 24, 48])
    values = np.stack([np.full((3, 3), 9.0), levels[:, None] + leads / 100])
    values[:, 2] = np.nan
    fields = {}
    for metric in metrics:
        for variable in ("geopotential", "specific_humidity"):
            fields[f"{metric}.{variable}"] = ("region", "level", "lead_time"), values
        fields[f"{metric}.2m_temperature"] = ("lead_time", "region"), values[:, 0].T
    axes = {
        "region": ["tropics", "global"],
        "level": levels,
        "lead_time": ("lead_time", leads, {"units": "hours"}),
    }
    xr.Dataset(fields, axes).to_netcdf(path, engine="scipy")


def test_result_files_from_a_directory_and_a_server(tmp_path, caplog):
    for model in ("hres_vs_hres_t0", "ens_vs_hres_t0", "gencast_vs_era5", "astra_vs_era5"):
        metrics = ["rmse"] if model.startswith("hres") else ["crps", "unbiased_spread_skill"]
        write_result_file(tmp_path / f"{model}_240x121_2020.nc", metrics)
    scores = read_scores(tmp_path, tmp_path)
    assert "pangu_vs_era5_240x121_2020.nc does not exist" in caplog.text
    expected = {("Z500", 24): 500.24, ("Z500", 48): 500.48, ("T2m", 24): 850.24, ("T2m", 48): 850.48}
    assert scores["rmse"] == {"hres": expected} and scores["crps"]["gencast"] == expected
    assert scores["spread_skill"]["astra"] == expected
    assert scores["spread_skill"]["gencast"]["Z500", 24] == 1 / 500.24

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert read_scores(tmp_path, f"http://127.0.0.1:{server.server_port}") == scores
        finally:
            server.shutdown()
    (tmp_path / "pangu_vs_era5_240x121_2020.nc").write_text("<html>Service unavailable</html>")
    with pytest.raises(OtterError, match=r"pangu.* is not one of WeatherBench 2's"):
        read_scores(tmp_path, tmp_path)
