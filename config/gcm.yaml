# The paper scaled down, on three simulated years of the general circulation model SPEEDY. For a laptop.
# It needs the extra `gcm` (docs/gcm.md). Only what differs from paper.yaml is here.

dataset:
  simulation: {model: speedy, frames: 4384, seed: 0}
  sources: {ready: null, native: null}
  period: [2000, 2002]
  split: {train: 2000, validation: 2001, test: 2002}
  grid: 48x25
  variables: [geopotential, temperature, specific_humidity, u_component_of_wind, v_component_of_wind]
  levels: [250, 500, 850]       # the record also has 700
  statics: [land_sea_mask, geopotential_at_surface]

tasks:
  acoustics: {enabled: false}

model: {width: 48, depths: [1, 1, 1], heads: 2, window: 6, harmonics_degree: 8}

training:
  batch: 4
  learning_rate: 4.0e-3
  final_learning_rate: 4.0e-5
  warmup_steps: 50
  validations: 5
  validation_starts: 64

stages:
  rft:
    learning_rates: [2.0e-5, 4.0e-5, 1.0e-4]
    training: &rft {length: 0.3 epochs, period: null}
  crps_rft:
    learning_rates: [2.0e-5, 4.0e-5, 1.0e-4]
    training: *rft

runs:                           # tuned on validation data, as base's rate is (docs/plus.md)
  plus: &plus {factors: {learning_rate: 2}}
  plus_half: *plus
  plus_quarter: *plus

scoring: {most_starts: 64, jobs: 1, batch: 8}

report:
  era5: false

machine: {threads: 1, memory_gb: 2, needs_gpu: false, checkpoint_minutes: 1}
cluster: {wall_hours: 2}
