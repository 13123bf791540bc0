# A small simulated atmosphere, for any CPU. Only what differs from paper.yaml is here.

dataset:
  simulation: {frames: 1200, seed: 0}
  sources: {ready: null, native: null}
  period: null
  split: null
  grid: 32x17

tasks:
  acoustics: {source: null, simulation: {cells: 32, trajectories: [64, 8, 8]}}

model: {width: 64, depths: [1, 1, 1], heads: 4, window: 4, harmonics_degree: 8}

training:
  length: 300 steps
  batch: 4
  learning_rate: 4.0e-3
  final_learning_rate: 4.0e-5
  warmup_steps: 20
  validations: 4
  validation_starts: 16

stages:
  rft:
    learning_rates: [2.0e-5, 4.0e-5, 1.0e-4]
    training: &rft {length: 36 steps, batch: 4, period: null, rollout: [2, 4], validations: 1, validation_leads: 4}
  crps_rft:
    learning_rates: [2.0e-5, 4.0e-5, 1.0e-4]
    training: {<<: *rft, batch: 2}   # of two members each
  acoustics:
    model: {width: 32, heads: 2, window: 4}
    training: {length: 200 steps, batch: 4}

runs:                           # tuned on validation data, as base's rate is (docs/plus.md)
  plus: &plus {factors: {learning_rate: 2}}
  plus_half: *plus
  plus_quarter: *plus
  acoustics_masked: {ours: false}   # cheap here, so part of `all`

ablations:
  wide: {model: {width: 80, depths: [1]}}
  deep: {model: {width: 48, depths: [2, 2, 2]}}
  window_5: {model: {window: 2}}
  acoustics_wide_576: {model: {width: 48, depths: [1]}}
  acoustics_wide_640: {model: {width: 56, depths: [1]}}

scoring: {lead_hours: 72, most_starts: 6, detail_hours: [24, 72], jobs: 1, batch: 6}

report:
  era5: false
  figures: {pareto: [wide, base, otter, crps, otter_crps, otter_ensemble]}   # few, so that `make demo` is short
  export: {starts: null}

machine: {threads: 1, memory_gb: 2, needs_gpu: false, checkpoint_minutes: 1}
cluster: {wall_hours: 1}
