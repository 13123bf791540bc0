"""The network and the forecaster in eager torch. `otter.kernels` has the fused equivalents."""
