import os
import sys
import time
import zlib

import psutil
import pytest
import torch

import otter
from otter.inference.model import Model
from otter.runtime.errors import OtterError
from otter.weights.checkpoint import Checkpoint
from otter.weights.source import read_metadata
from otter.weights.tensor_checksums import prefetch_checksums
from otter.weights.tensor_file import BLOCK_BYTES, read_tensors, write_tensors
from tests import tiny
from tests.inference.models import make_weather, stack_channels, write_model


def write_and_open(path, **tensors):
    write_tensors(path, 1, tensors, {})
    return read_tensors(path, 1)[0]


def test_tensors_of_any_dtype_shape_and_stride_are_read_after_the_file_is_replaced(tmp_path):
    tensors = {
        "channels_last": torch.randn(7, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "double": torch.randn(3, 40).double(),
        # NumPy gives stride 0 to the empty statistics of data without static fields.
        "empty": torch.empty_strided((0,), (0,), dtype=torch.float64),
        "single": torch.ones(4, dtype=torch.bfloat16)[::4],
        "scalar": torch.tensor(3),
    }
    file = write_and_open(tmp_path / "file", **tensors)
    write_and_open(tmp_path / "file", other=torch.ones(500))
    torch.testing.assert_close(dict(file), tensors, rtol=0, atol=0)
    torch.testing.assert_close({name: file.read(x) for name, x in file.items()}, tensors, rtol=0, atol=0)


def test_a_file_truncated_after_opening_is_rejected(tmp_path):
    file = write_and_open(tmp_path / "file", x=torch.ones(100))
    (tmp_path / "file").write_bytes(b"")
    with pytest.raises(OtterError, match="changed while"):
        file.read(file["x"])


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs Linux and no GPU")
def test_building_a_network_does_not_page_in_the_mapping(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.MODEL, "width", 256)
    checkpoint = Checkpoint.load(write_model(tmp_path))
    checkpoint.build_forecaster(torch.device("cpu"))
    path = checkpoint.file.path
    (mapping,) = (mapping for mapping in psutil.Process().memory_maps() if mapping.path == str(path))
    assert mapping.rss < path.stat().st_size / 4


def test_a_tensor_of_several_blocks_has_zlibs_checksum_and_converts_as_a_whole(tmp_path):
    x = torch.randn(3, BLOCK_BYTES // 4 - 5)
    file = write_and_open(path := tmp_path / "file", x=x)
    assert read_metadata(path, 1)["crc32"] == {"x": zlib.crc32(x.numpy().tobytes())}
    for target in (torch.empty_like(x, dtype=torch.bfloat16), torch.empty(x.shape[::-1]).T):
        assert torch.equal(file.copy_tensor(file["x"], target), x.to(target.dtype))
    prefetch_checksums(path)  # of the intact content, which must not vouch for the corrupt one
    time.sleep(0.2)
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    with pytest.raises(OtterError, match="checksums do not match"):
        read_tensors(path, 1)


def test_shared_weights_give_the_same_forecast_until_their_file_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.MODEL, "width", 128)
    monkeypatch.setattr("otter.weights.tensor_file.MIN_SHARED_BYTES", 4 * 128**2)
    copied, shared = otter.load(write_model(tmp_path), device="cpu"), Model.open([tmp_path], "cpu")
    shared.share_file_memory()
    expected = stack_channels(otter.forecast(copied, make_weather(), "12h"))
    assert (stack_channels(otter.forecast(shared, make_weather(), "12h")) == expected).all()
    addresses = {weight.data_ptr() for weight in shared.checkpoints[0].weights.values()}
    assert addresses & {weight.data_ptr() for weight in shared.ensemble.runs[0][0].parameters()}
    with (tmp_path / "weights.safetensors").open("r+b") as file:
        file.seek(-4000, os.SEEK_END)
        file.write(bytes(4000))
    assert (stack_channels(otter.forecast(copied, make_weather(), "12h")) == expected).all()
    with pytest.raises(OtterError, match="changed while"):
        otter.forecast(shared, make_weather(), "12h")
