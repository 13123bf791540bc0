"""The installed Triton compiles the kernels for real GPUs. Its interpreter, which the other tests use
without a GPU, accepts code that the compiler rejects."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from otter.config.load import load_config
from otter.kernels.operands import QUANTISED_DTYPES
from otter.model.randomness import RandomState
from otter.model.tiling import Tiling
from otter.model.unet import UNet
from otter.training.muon import Matrix, orthogonalise_batch

triton = pytest.importorskip("triton", reason="Triton is not installed")
SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # per block, by compute capability
RUN_KERNEL = triton.JITFunction.run
ATTENTION = {"_attention_forward", "_query_backward", "_key_backward"}
MUON = {"_update_momentum", "_normalise_directions", "_multiply_symmetric", "_apply_update"}
ROWS = {"_norm_forward", "_norm_backward", "_activation_backward"}
INT8 = {"_quantise_rows", "_multiply_int8", "_transpose_int8", "_balance_scales"}
EPILOGUES = {"_matmul_swiglu", "_matmul_rope"}
# The compute capability, the precision, the changes to the paper's model, and the kernels to compile.
CASES = [
    (80, "bf16", {}, ROWS | ATTENTION | MUON | {"_activation_forward", "_rotate_qk"}),
    (80, "bf16", {"width": 320, "window": 16}, ATTENTION),
    (80, "int8", {}, ROWS | INT8 | {"_activation_forward"}),
    (86, "int8", {"width": 2304}, INT8 | ATTENTION | {"_activation_backward", "_multiply_symmetric"}),
    (89, "int8", {}, INT8 | ATTENTION),
    (90, "fp8", {}, ROWS | ATTENTION | MUON | EPILOGUES | {"_quantise_rows", "_transpose_u8"}),
    (90, "int8", {}, INT8 | EPILOGUES),
    (120, "int8", {}, INT8 | {"_activation_backward", "_multiply_symmetric"}),
]


def run_on_meta_tensors(precision, overrides):
    """Run a stage, forward and backward, and Muon."""
    from otter.kernels import muon
    from otter.kernels.stage import fuse_network

    model = load_config("paper").model.model_copy(update={"depths": (1,), **overrides})
    with torch.device("meta"):
        network = UNet(model, Tiling.from_settings(model, (121, 240)), 1, 1, None)
        for parameter in network.parameters():
            parameter.grad = torch.zeros_like(parameter)
        fuse_network(network, torch.bfloat16, QUANTISED_DTYPES.get(precision))
        stage, layers, saved = network.stages[0], network.select_layers(), []
        x, random_state = torch.zeros(1, layers[0].tokens, model.width), RandomState(0, torch.zeros(1).int())
        calls = [stage.create_call(layer, x, random_state, None) for layer in layers]
        stage.run.backward(stage.run.forward(x, calls, torch.float32, saved), calls, torch.float32, saved)
        matrices = [Matrix(*torch.zeros(3, *layers[0].ffn_in.weight.shape))]
        directions = muon.compute_directions(matrices, torch.ones(()), 0.95)
        muon.apply_updates(matrices, orthogonalise_batch(directions, muon.multiply_symmetric), 0.1, 0.1)


def measure_shared_memory(capability, precision, overrides, kernel_names):
    """Compile those of `kernel_names` that a step launches, and return their shared memory in bytes."""
    from triton.backends.compiler import GPUTarget

    shared_bytes = {}

    def compile_only(self, *arguments, **options):
        if (name := self.__name__) in kernel_names:
            kernel = RUN_KERNEL(self, *arguments, **options | {"warmup": True})
            shared_bytes[name] = max(shared_bytes.get(name, 0), kernel.metadata.shared)

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton caches its compiler per device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch("otter.kernels.launch.count_sms", lambda device: 132),
        patch("otter.kernels.launch.is_hopper", lambda device: capability == 90),
    ):
        run_on_meta_tensors(precision, overrides)
    return shared_bytes


@pytest.mark.slow
def test_kernels_compile_and_fit_in_shared_memory():
    command = [sys.executable, "-Werror::UserWarning", "-m", "tests.kernels.test_compiling"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    results = map(json.loads, subprocess.check_output(command, env=environment).splitlines())
    for (capability, _, _, kernel_names), shared_bytes in zip(CASES, results, strict=True):
        assert shared_bytes.keys() == kernel_names
        assert 0 < max(shared_bytes.values()) <= SHARED_MEMORY_KIB[capability] * 1024, (
            capability,
            shared_bytes,
        )


if __name__ == "__main__":
    for case in CASES:
        print(json.dumps(measure_shared_memory(*case)), flush=True)
