# The paper's recipe in a CPU's bf16 against float32, at the smallest width that uses bf16 (docs/speed.md).
# It needs data=PATH, and a processor with bf16: on any other, both rows compute in float32.
preset: local
seeds: 3
model: {width: 256, depths: [1], heads: 4, patch: 4, window: 9}
training: {length: 1000 steps, learning_rate: 2.0e-3, final_learning_rate: 2.0e-5, validations: 2}
scoring: {lead_hours: 72}
machine: {threads: 1}
runs:
  float32: {training: {precision: float32}}
  bf16: {training: {precision: bf16}}
report:
  tables: {recipe: [float32, bf16]}
