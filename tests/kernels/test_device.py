"""Device selection on machines that are simulated by a stub of nvidia-smi and by patches of torch."""

import os

import pytest
import torch

from otter.inference.model import Model
from otter.kernels import device as devices
from otter.kernels.engine import check_precision, choose_forecast_precision, list_precisions
from otter.kernels.selfcheck import choose_kernels
from otter.runtime import nvidia
from otter.runtime.errors import OtterError
from tests import tiny

GPU = torch.device("cuda:0")
NVIDIA_SMI = '#!/bin/sh\nif [ "$1" = -L ]; then echo "GPU 0: NVIDIA A100 (UUID: GPU-1)"; else echo {}; fi\n'


@pytest.fixture(autouse=True)
def isolate_machine(monkeypatch):
    def refuse_library(name):
        raise OSError(name)

    removed = ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", *devices.ALLOCATOR_VARIABLES)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in removed})
    monkeypatch.setattr(nvidia.ctypes, "CDLL", refuse_library)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    nvidia.list_visible_gpus.cache_clear()
    yield
    nvidia.list_visible_gpus.cache_clear()


@pytest.fixture
def install_driver(monkeypatch, tmp_path):
    def write_stub(version):
        (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI.format(version))
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return write_stub


@pytest.fixture
def install_gpu(monkeypatch):
    def patch_torch(name, capability, architectures, hip=None):
        answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_name": name}
        answers |= {"get_device_capability": capability, "get_arch_list": architectures}
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "hip", hip)

    return patch_torch


@pytest.mark.parametrize("name", [None, "cuda"])
def test_old_driver_stops_with_the_remedy(install_driver, name):
    install_driver("535.183.01")
    with pytest.raises(OtterError, match=r"535\.183\.01.*too old.*CUDA 13\.2.*Update the driver to 580"):
        Model.open(["no-such-run"], name)
    passed, detail = devices.check_gpu(required=False)
    assert not passed and "535.183.01" in detail


def test_old_driver_is_found_without_nvidia_smi(monkeypatch, install_driver):
    class Library:
        def cuDriverGetVersion(self, version):
            version._obj.value = 12020

        def cuInit(self, flags):
            return 0

    monkeypatch.setattr(nvidia.ctypes, "CDLL", lambda name: Library())
    with pytest.raises(OtterError, match=r"for CUDA 12\.2\. That driver is too old"):
        devices.select_default_device()


@pytest.mark.parametrize(("build", "problem"), [("13.2", "cannot use it"), (None, "built without CUDA")])
def test_new_driver_is_not_called_old(monkeypatch, install_driver, build, problem):
    install_driver("590.10")
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(OtterError, match=problem):
        devices.select_default_device()


def test_cpu_is_used_on_request_or_without_a_gpu(monkeypatch, install_driver):
    assert devices.select_default_device().type == "cpu"
    install_driver("535.183.01")
    nvidia.list_visible_gpus.cache_clear()
    assert devices.select_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.select_default_device().type == "cpu"


def test_v100_needs_a_build_that_supports_it(install_gpu):
    install_gpu("Tesla V100", (7, 0), ["sm_100", "sm_75", "sm_90a", "compute_120"])
    with pytest.raises(OtterError, match=r"V100 has compute capability 7\.0.*7\.5 or newer.*CUDA 12\.6"):
        devices.select_default_device()
    install_gpu("Tesla V100", (7, 0), ["sm_50", "sm_70", "sm_90"])
    assert devices.select_default_device() == GPU


@pytest.mark.parametrize(
    ("capability", "hip", "expected"),
    [
        ((7, 0), None, {"float32"}),
        ((8, 0), None, {"float32", "bf16", "int8"}),
        ((9, 0), None, {"float32", "bf16", "int8", "fp8"}),
        ((9, 4), "7.1", {"float32", "bf16"}),
    ],
)
def test_precisions_of_each_gpu(install_gpu, capability, hip, expected):
    install_gpu("This GPU", capability, ["gfx942"] if hip else ["sm_70"], hip)
    assert set(list_precisions(devices.select_default_device())) == expected
    for precision in {"int8", "fp8"} - expected:
        assert choose_forecast_precision(precision, GPU) == "bf16"
        with pytest.raises(OtterError, match=f"{precision} needs NVIDIA's .*, not This GPU"):
            check_precision(precision, GPU)
    if "int8" not in expected:
        kernels = choose_kernels(tiny.create_settings().model, (9, 16), GPU, "bf16")
        assert kernels.startswith("plain, since the fused kernels need NVIDIA's Ampere")


@pytest.mark.parametrize("variable", [None, *devices.ALLOCATOR_VARIABLES])
def test_allocator_default_applies_only_without_a_user_setting(install_gpu, variable):
    install_gpu("NVIDIA A100", (8, 0), ["sm_80"])
    settings = {variable: "max_split_size_mb:64"} if variable else {}
    os.environ.update(settings)
    devices.select_default_device()
    actual = {name: os.environ[name] for name in devices.ALLOCATOR_VARIABLES if name in os.environ}
    assert actual == (settings or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
