# Your own files, through data=PATH, with a model that a CPU can train. Only what differs from paper.yaml is here.

dataset:                        # null: taken from the files
  sources: {ready: null, native: null}
  period: null
  split: null
  grid: null
  step_hours: null
  variables: null
  levels: null
  statics: null

tasks:
  acoustics: {enabled: false}   # it would download 290 GB

model: {width: 48, depths: [1, 1, 1, 1, 1], heads: 2, window: null}

training:
  length: 2000 steps
  batch: 2
  learning_rate: 4.0e-3
  final_learning_rate: 4.0e-5
  warmup_steps: 50
  validations: 10
  validation_starts: 24

stages:
  rft:
    learning_rates: [5.0e-5, 1.0e-4, 2.5e-4]
    training: &rft {length: 200 steps, period: null, rollout: [4, 8], validations: 2, validation_leads: 4}
  crps_rft:
    learning_rates: [5.0e-5, 1.0e-4, 2.5e-4]
    training: *rft
  acoustics:
    training: {length: 4 epochs, batch: 2}

runs:                           # tuned on validation data, as base's rate is (docs/plus.md)
  plus: &plus {factors: {learning_rate: 2}}
  plus_half: *plus
  plus_quarter: *plus

ablations:
  wide: {model: {width: 64, depths: [1, 1, 1]}}
  deep: {model: {width: 40, depths: [1, 2, 2, 2, 1]}}
  window_5: {model: {window: 3}}

scoring: {lead_hours: 72, start_hours: null, most_starts: 128, detail_hours: [24, 72], jobs: 1}

report:
  era5: false                   # true: compare 240x121 scores of 2020 with the rivals' scores
  figures: {pareto: [base]}

machine: {memory_gb: 12, needs_gpu: false, checkpoint_minutes: 2}
