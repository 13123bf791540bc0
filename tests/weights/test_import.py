import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr

import otter
from otter.core.batch import Batch
from otter.core.run_directory import verify_run
from otter.core.training_period import require_no_training_overlap
from otter.inference.ensemble import Ensemble
from otter.inference.importing import import_model
from otter.model.encoding import compute_fourier_features
from otter.runtime.errors import OtterError
from otter.weights import convert, statistics
from otter.weights.checkpoint import Checkpoint
from tests.data.server import serve_directory
from tests.inference.models import make_weather, write_model
from tests.weights.hub import ENSEMBLE, override_network

EMBED, HEAD = "tokeniser.conv.weight", "final_conv.weight"


@pytest.fixture(scope="module")
def run(golden, tmp_path_factory):
    golden.import_model(golden.hub, directory := tmp_path_factory.mktemp("imported") / "run")
    return directory


@pytest.fixture(scope="module")
def ensemble(golden, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ensemble")
    return golden.write_ensemble(directory / "upstream", directory / "run")


def test_the_forecast_matches_upstream(golden, run):
    verify_run(run)
    loaded = otter.load(run)
    actual, checkpoint = otter.forecast(loaded, golden.input, "24h"), Checkpoint.load(run)
    expected, start = xr.load_dataset(golden.directory / "forecast.nc"), xr.load_dataset(golden.input)

    def compute_z_scores(data):
        fields = [
            data[c.variable].sel({"level": c.level} if c.level else {}) for c in checkpoint.task.channels
        ]
        return np.stack(fields) / checkpoint.statistics.std[:, None, None]

    expected["specific_humidity"] = expected["specific_humidity"].clip(min=0)
    actual, expected = (
        compute_z_scores(item.isel(time=0, prediction_timedelta=-1)) for item in (actual, expected)
    )
    relative_difference = np.linalg.norm(actual - expected) / np.linalg.norm(
        expected - compute_z_scores(start.isel(time=-1))
    )
    assert relative_difference < 0.03
    assert loaded.ensemble.kernels == "fused"
    assert checkpoint.cost["imported"]["check"]["outcome"] == "agrees"


def omit_harmonic_signs(monkeypatch):
    monkeypatch.setattr(convert, "compute_harmonic_signs", lambda degree: torch.ones((degree + 1) ** 2))


def sort_levels_numerically(monkeypatch):
    monkeypatch.setattr(
        convert, "get_upstream_name", lambda channel: f"{channel.variable}/{channel.level or 0:04}"
    )


def swap_two_levels(monkeypatch):
    swap = {f"temperature/level_{a}": f"temperature/level_{b}" for a, b in ((700, 850), (850, 700))}
    name = convert.get_upstream_name
    monkeypatch.setattr(convert, "get_upstream_name", lambda channel: swap.get(name(channel), name(channel)))


def omit_unit_scaling(monkeypatch):
    monkeypatch.setattr(statistics, "IN_THOUSANDS", ())


@pytest.mark.parametrize(
    "inject_defect", [omit_harmonic_signs, sort_levels_numerically, swap_two_levels, omit_unit_scaling]
)
@pytest.mark.parametrize("members", [False, True])
def test_a_wrong_conversion_fails_the_reference_check(
    golden, ensemble, inject_defect, members, monkeypatch, tmp_path
):
    inject_defect(monkeypatch)
    with pytest.raises(OtterError, match="does not reproduce its reference"):
        golden.import_model(ensemble if members else golden.hub, tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_ensemble_passes_the_check_unless_imported_as_deterministic(golden, ensemble, tmp_path):
    check = golden.import_model(ensemble, tmp_path / "run")["check"]
    assert (check["outcome"], check["members"]) == ("agrees", [8, 10])
    deterministic = golden.write_variant(tmp_path / "deterministic", reference=False)
    shutil.copytree(ensemble / "reference_forecast.zarr", deterministic / "reference_forecast.zarr")
    with pytest.raises(OtterError, match="does not reproduce"):
        golden.import_model(deterministic, tmp_path / "other")


def test_drop_path_varies_by_member_and_step_and_not_with_the_batch(ensemble):
    pooled, skipped = Ensemble.load([ensemble.with_name("run")], torch.device("cpu")), []
    forecaster = pooled.runs[0][0]
    layers = forecaster.network.select_layers
    forecaster.network.register_forward_pre_hook(lambda _, a: skipped.append({*layers()} - {*layers(a[1])}))
    history = forecaster.denormalise(torch.randn(2, 4, 82, 17, 32))
    batch = Batch(history, torch.zeros(2, 5, 17, 32), torch.tensor([6.0, 18.0]).double(), history[:, :0])
    *_, batched = pooled.rollout(batch, 3, 6)
    assert len(skipped) == 2 * 3 * 6 and len({*map(frozenset, skipped)}) > 12
    assert np.mean([len(item) for item in skipped]) / len(layers()) == pytest.approx(0.1, abs=0.04)
    *_, single = pooled.rollout(Batch(*(x[1:] for x in vars(batch).values())), 3, 2)
    assert torch.equal(single, batched[1:, :2])


def add_zero_inputs(tensors):
    tensors[EMBED] = torch.cat(
        [tensors[EMBED][:, :348], torch.ones(32, 82, 2, 1), tensors[EMBED][:, 348:]], 1
    )


def narrow_ffn(tensors, keep=96):
    for name in (name for name in tensors if "w1_w2" in name):
        tensors[name] = torch.cat([half[:keep] for half in tensors[name].chunk(2)])
    for name in (name for name in tensors if "w3_proj.weight" in name):
        tensors[name] = tensors[name][:, :keep]


def zero_ffn_units(tensors):
    for name in (name for name in tensors if "w3_proj.weight" in name):
        tensors[name][:, 96:] = 0


def test_inputs_that_are_always_zero_are_dropped(golden, tmp_path):
    source = golden.write_variant(tmp_path / "source", {"model": {"scale_compatible": True}}, add_zero_inputs)
    assert golden.import_model(source, tmp_path / "run")["check"]["difference"] < 0.03


def test_a_narrower_feed_forward_network_is_padded(golden, tmp_path):
    forecasts = []
    for change in (narrow_ffn, zero_ffn_units):
        source = golden.write_variant(tmp_path / change.__name__, tensors=change, reference=False)
        origin = golden.import_model(source, source / "run")
        assert origin["check"] == {"outcome": "there is no reference forecast"}
        forecasts.append(otter.forecast(source / "run", golden.input, "6h"))
    xr.testing.assert_allclose(*forecasts)


def test_fourier_position_features_match_upstream(golden, tmp_path):
    """`expected` is the input of the upstream SpatialEmbedding's linear layer at (1, 3) of 4 x 8."""
    table = compute_fourier_features(SimpleNamespace(tokens=(4, 8)), 8, 2, 400)
    expected = [-0.2289, -0.8439, 0.9734, 0.5365, -0.8621, -0.9816, -0.5068, -0.1909]
    assert table[11, [1, 6, 9, 14, 17, 22, 25, 30]].tolist() == pytest.approx(expected, abs=2e-4)

    weight, embedding = torch.randn(32, 256), {"_target_": "a.SpatialEmbedding", "max_scale": 400}
    change = {"embedding.linear.weight": weight}
    source = golden.write_variant(
        tmp_path / "source", override_network(pos_embedding=embedding), lambda t: t.update(change), False
    )
    golden.import_model(source, tmp_path / "run")
    loaded = otter.load(tmp_path / "run")
    network = loaded.ensemble.runs[0][0].network
    assert torch.equal(network.harmonics, compute_fourier_features(network.tiling, 64, 0.1, 400))
    assert torch.equal(network.position.weight, weight) and loaded.ensemble.kernels == "fused"
    assert np.isfinite(otter.forecast(loaded, golden.input, "6h")["2m_temperature"]).all()


def test_non_overlapping_patches_are_padded_with_zeros(golden, tmp_path):
    def make_kernels_square(tensors):
        tensors |= {name: tensors[name][:, :, :1] for name in (EMBED, HEAD)}

    source = golden.write_variant(
        tmp_path / "source", {"model": {"data_grid_num_lat": 16}}, make_kernels_square, False
    )
    golden.import_model(source, tmp_path / "run")
    network = Checkpoint.load(tmp_path / "run").build_forecaster(torch.device("cpu")).network
    x = torch.randn(1, network.embed.in_channels, 16, 32)
    expected = torch.nn.functional.conv2d(x, network.embed.weight[:, :, :1], network.embed.bias)
    torch.testing.assert_close(network.embed(network.tiling.pad(x)), expected, atol=1e-4, rtol=0)
    assert network.tiling.margins == (0, 0) and not network.head.weight[:, :, 1].any()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (override_network(noise_dim=32), {}, "noise_dim"),
        (override_network(token_dimensions=[32, 64, 64]), {}, "unequal token_dimensions"),
        (
            override_network(pos_embedding={"_target_": "a.LearntEmbedding"}),
            {},
            "pos_embedding LearntEmbedding",
        ),
        (override_network(window_size=5), {}, "window_size 5"),
        (override_network(attn_dropout_rate=0.1) | ENSEMBLE, {}, "attn_dropout_rate"),
        (override_network(num_heads="${eval:'1 + 1'}"), {}, "num_heads is .* evaluates nothing"),
        (override_network(num_heads="${model.backbone_network.num_heads}"), {}, "are circular"),
        (override_network(num_bottom_blocks=2), {}, "bottom_swin_stage.1.first_block.* is absent"),
        ({}, {"bottom_swin_stage.0.ffn.experts.0.weight": torch.ones(1)}, "mixture of experts"),
        ({}, {"extra.weight": torch.ones(1)}, "the tensor extra.weight"),
        ({}, {"final_conv.bias": torch.full((82,), torch.nan)}, "NaN"),
    ],
)
def test_unsupported_features_are_rejected_by_name(golden, config, tensors, message, tmp_path):
    source = golden.write_variant(tmp_path / "source", config, lambda weights: weights.update(tensors))
    with pytest.raises(OtterError, match=message):
        golden.import_model(source, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_is_never_replaced_and_missing_data_is_named(golden, run, tmp_path):
    with pytest.raises(OtterError, match="exists"):
        golden.import_model(golden.hub, run)
    with pytest.raises(OtterError, match="--data"):
        import_model(str(golden.hub), tmp_path / "run", None, golden.statistics)


def test_downloaded_statistics_must_have_their_hash(monkeypatch, tmp_path):
    (tmp_path / "era5_240x121_mean.nc").write_bytes(b"CDF\x01 something else")
    with serve_directory(tmp_path) as server:
        monkeypatch.setenv("OTTER_STATISTICS_URL", server.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        with pytest.raises(OtterError, match="SHA-256"):
            statistics.fetch_statistics("era5_240x121", None)
    assert not list(tmp_path.glob("cache/**/era5*"))


@pytest.mark.slow
def test_a_forecast_from_the_hub_imports_once_per_revision(golden, run, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    xr.load_dataset(golden.input).drop_encoding().to_zarr(tmp_path / "era5.zarr", zarr_format=2)
    with serve_directory(tmp_path) as store:
        source = golden.write_variant(
            hub.root / "lab/tiny", {"data_source": {"path": f"{store.url}/era5.zarr"}}
        )
        (source / "README.md").write_text("---\ntags: [weather]\nlicense: mit\n---\n")
        first = otter.forecast("hf://lab/tiny", f"{store.url}/era5.zarr", "6h")
        xr.testing.assert_equal(first, otter.forecast(run, golden.input, "6h"))
        (cost,) = tmp_path.glob("cache/otter/models/*/cost.json")
        origin = json.loads(cost.read_text())["imported"]
        assert (origin["source"], origin["licence"], len(origin["revision"])) == ("hf://lab/tiny", "mit", 40)
        assert "Diaconu" in first.attrs["acknowledgement"]
        hub.requests.clear(), store.requests.clear()
        otter.load("hf://lab/tiny")
        assert not store.requests and not [path for _, path in hub.requests if "resolve" in path]
        (source / "README.md").write_text("A new commit.")
        assert "not stated" in otter.load("hf://lab/tiny").credits[0]
        assert "licence: mit" in otter.load(f"hf://lab/tiny@{origin['revision']}").credits[0]
    with pytest.raises(OtterError, match="Cannot download hf://lab/absent"):
        otter.load("hf://lab/absent")


def test_otter_layout_loads_from_any_file_name_and_from_the_hub(hub, tmp_path):
    directory, repository = write_model(tmp_path / "run"), hub.root / "lab/native"
    repository.mkdir(parents=True)
    shutil.copy(directory / "weights.safetensors", repository / "best.safetensors")
    import_model("hf://lab/native", tmp_path / "copy")
    expected = otter.forecast(directory, make_weather(), "6h")
    for name in (repository / "best.safetensors", "hf://lab/native/best.safetensors", tmp_path / "copy"):
        xr.testing.assert_equal(otter.forecast(name, make_weather(), "6h"), expected)


def test_the_training_period_is_read_from_the_config(golden, tmp_path):
    dates = {"train_start_date": "1990-01-01 00:00:00", "train_end_date": "2018-12-31 18:00:00"}
    source = golden.write_variant(tmp_path / "source", {"constants": {"data": dates}}, reference=False)
    golden.import_model(source, tmp_path / "run")
    require_no_training_overlap([tmp_path / "run"], np.array(["2019-01-01"], "datetime64[h]"), False)
    with pytest.raises(OtterError, match="trained on 1990-01-01 00:00 to 2018-12-31 18:00"):
        require_no_training_overlap([tmp_path / "run"], np.array(["2018-12-31"], "datetime64[h]"), False)
