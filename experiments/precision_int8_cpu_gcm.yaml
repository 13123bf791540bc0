# INT8's reference against the default precision on 120 days of SPEEDY, shortened for a CPU (docs/speed.md).
preset: gcm
seeds: 3
dataset: {simulation: {frames: 480}, period: null, split: null}
model: {width: 256, depths: [1], heads: 4, patch: 4, history: 2, clock: solar, scaled_output: true}
training: {length: 400 steps, batch: 8, learning_rate: 3.0e-3, final_learning_rate: 3.0e-5, validations: 1}
scoring: {lead_hours: 72}
runs:
  bf16: {training: {precision: bf16}}
  int8: {training: {precision: int8}}
report:
  tables: {recipe: [bf16, int8]}
