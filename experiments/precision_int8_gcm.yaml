# Training and forecasts in INT8 against the default precision, on SPEEDY's record (docs/speed.md).
preset: gcm
seeds: 3
model: {width: 256, heads: 4}
training: {length: 10 epochs, batch: 8, learning_rate: 2.0e-3, final_learning_rate: 2.0e-5, validations: 2}
scoring: {lead_hours: 120}
runs:
  bf16: {training: {precision: bf16}}
  int8: {training: {precision: int8}}
report:
  tables: {recipe: [bf16, int8]}
