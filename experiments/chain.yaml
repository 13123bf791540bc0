# The training stages of the recipe plus against the paper's (docs/plus.md).
preset: gcm
stages:
  crps: {training: {learning_rate: 1.0e-3}}   # a quarter of the preset's
runs:
  base_solar: {label: Base with the solar clock, model: {clock: solar}, ours: true}
report:
  tables:
    recipe: [base, base_solar, plus_quarter, otter, plus_rft, patch_1, plus_xl, otter_xl, plus_xl_rft, otter_crps, plus_crps]
  figures:
    pareto: [base, plus_quarter, otter, plus_rft, patch_1, plus_xl, otter_xl, plus_xl_rft, otter_crps, plus_crps]
