from importlib import metadata

import numpy as np
import pytest
import xarray as xr

from otter.config.dataset import Simulation
from otter.config.load import load_config
from otter.data.synthetic import speedy
from otter.pipeline.jobs import build_data_source
from otter.pipeline.plan import Plan
from otter.pipeline.preflight import Preflight
from otter.runtime.errors import OtterError

SIGMA = np.array([0.025, 0.095, 0.2, 0.34, 0.51, 0.685, 0.835, 0.95])


def compute_standard_atmosphere(hpa):
    """Return the standard troposphere at `hpa`, with a wind that is linear in the logarithm of pressure."""
    temperature = 288.15 * (hpa / 1013.25) ** 0.190263
    return {
        "temperature": temperature,
        "geopotential": 9.80665 * (288.15 - temperature) / 0.0065,
        "u_component_of_wind": -20 * np.log(hpa / 1000),
        "specific_humidity": 0.01 * np.log(hpa / 400),
    }


def test_pressure_levels_match_standard_atmosphere_above_and_below_ground():
    surface = np.array([[[1020.0, 900], [700, 540]]])
    actual = speedy.interpolate_to_levels(
        compute_standard_atmosphere(SIGMA[:, None, None] * surface[:, None]), SIGMA, surface
    )
    levels = np.broadcast_to(speedy.LEVELS[:, None, None], (1, 4, 2, 2))
    expected = compute_standard_atmosphere(levels)
    clamped = compute_standard_atmosphere(np.minimum(levels, 0.95 * surface))
    np.testing.assert_allclose(actual["temperature"], expected["temperature"], atol=0.35)
    np.testing.assert_allclose(actual["geopotential"], expected["geopotential"], atol=9.81 * 50)
    np.testing.assert_allclose(actual["geopotential"][0, 3, 1], expected["geopotential"][0, 3, 1], atol=9.81)
    np.testing.assert_allclose(actual["u_component_of_wind"], clamped["u_component_of_wind"])
    np.testing.assert_allclose(actual["specific_humidity"], clamped["specific_humidity"].clip(0), atol=1e-12)


def test_preflight_fails_without_jcm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = Plan(load_config("gcm"))
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    failed = [check.detail for check in Preflight(plan, None).run() if not check.passed]
    assert len(failed) == 1 and "pip install -e '.[gcm]'" in failed[0]


def test_seed_changes_data_location_and_run_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans = [Plan(load_config("gcm", {"dataset": {"simulation": {"seed": seed}}})) for seed in (0, 1)]
    assert len({build_data_source(plan).location for plan in plans}) == 2
    assert len({plan.artifacts.runs["base"].key for plan in plans}) == 2


@pytest.mark.slow
def test_resumed_simulation_equals_uninterrupted_one(tmp_path, monkeypatch):
    pytest.importorskip("jcm", reason="needs the extra `gcm`: make test-gcm")
    import jax

    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "compiled"))
    monkeypatch.setattr(speedy, "CHUNK", 4)
    monkeypatch.setattr(speedy, "SPIN_UP_CHUNKS", 1)
    settings, simulate_chunk = Simulation(model="speedy", frames=26), speedy.Speedy.simulate_chunk
    speedy.write_speedy(settings, tmp_path / "complete.zarr")
    frame_counts = []

    def fail_on_fourth_chunk(self):
        frame_counts.append(self.frame_count)
        if len(frame_counts) == 4:
            raise OtterError("stopped")
        return simulate_chunk(self)

    monkeypatch.setattr(speedy.Speedy, "simulate_chunk", fail_on_fourth_chunk)
    with pytest.raises(OtterError, match="stopped"):
        speedy.write_speedy(settings, tmp_path / "resumed.zarr")
    assert not (tmp_path / "resumed.zarr").exists()
    speedy.write_speedy(settings, tmp_path / "resumed.zarr")
    assert frame_counts == [-4, 0, 4, 8, 8, 12, 16, 20, 24] and not (tmp_path / "resumed.unfinished").exists()
    complete, resumed = (
        xr.load_dataset(tmp_path / name, engine="zarr") for name in ("complete.zarr", "resumed.zarr")
    )
    xr.testing.assert_identical(complete, resumed)
    assert all(np.isfinite(values).all() for values in complete.values())
    tibet, pacific = ({"latitude": 33, "longitude": east} for east in (86, 200))
    height = complete["geopotential_at_surface"] / 9.81
    assert height.sel(tibet, method="nearest") > 4000 and abs(height.sel(pacific, method="nearest")) < 100
    land = complete["land_sea_mask"]
    assert [float(land.sel(point, method="nearest")) for point in (tibet, pacific)] == [1, 0]
    other = simulate_chunk(speedy.Speedy(1))["temperature"]
    assert not np.array_equal(other, simulate_chunk(speedy.Speedy(0))["temperature"])
