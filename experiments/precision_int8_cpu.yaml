# INT8's reference against the default precision on real data, shortened for a CPU (docs/speed.md). It needs data=PATH.
preset: local
seeds: 3
model: {width: 256, depths: [1], heads: 4, patch: 8, window: 9, history: 2, harmonics_degree: 8, clock: solar, scaled_output: true}
training: {length: 400 steps, batch: 4, learning_rate: 3.0e-3, final_learning_rate: 3.0e-5, validations: 1}
machine: {threads: 1, memory_gb: 2}
runs:
  bf16: {training: {precision: bf16}}
  int8: {training: {precision: int8}}
report:
  tables: {recipe: [bf16, int8]}
