# The choice of base's learning rate in the preset gcm (docs/gcm.md).
preset: gcm
runs:
  rates: {label: Base, sweep: {training.learning_rate: [2.0e-3, 4.0e-3, 8.0e-3]}}
report:
  tables: {learning_rates: [rates]}
