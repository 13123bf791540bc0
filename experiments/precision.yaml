# Training in bf16 and FP8 against float32 (docs/speed.md). It needs an H100, and data=PATH.
preset: local
seeds: 3
model: {width: 256, heads: 4}
training: {length: 600 steps, batch: 4, learning_rate: 1.0e-3}
runs:
  float32: {training: {precision: float32}}
  bf16: {training: {precision: bf16}}
  fp8: {training: {precision: fp8}}
report:
  tables: {recipe: [float32, bf16, fp8]}
