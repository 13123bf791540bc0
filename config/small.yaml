# Real ERA5 at 64x32, for one GPU. Only what differs from paper.yaml is here.

dataset:
  sources:
    ready: gs://weatherbench2/datasets/era5/1959-2023_01_10-6h-64x32_equiangular_conservative.zarr
  grid: 64x32

tasks:
  acoustics: {enabled: false}   # it would download 290 GB

model: {width: 384, depths: [2, 4, 2], heads: 6, window: 8}

training: {length: 10 epochs, learning_rate: 8.0e-4, final_learning_rate: 8.0e-6, validations: 10}

stages:
  rft:
    learning_rates: [4.0e-6, 8.0e-6, 2.0e-5]
    training: &rft {length: 1 epoch, period: [2016, 2019]}
  crps_rft:
    learning_rates: [4.0e-6, 8.0e-6, 2.0e-5]
    training: *rft
  acoustics:
    training: {length: 10 epochs}

ablations:
  wide: {model: {width: 576, depths: [1, 2, 1]}}
  deep: {model: {width: 288, depths: [3, 8, 3]}}
  window_5: {model: {window: 4}}

scoring: {jobs: 1, batch: 16}

machine: {memory_gb: 12, needs_gpu: false, checkpoint_minutes: 10}
