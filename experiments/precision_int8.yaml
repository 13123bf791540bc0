# Training and forecasts in INT8 against the default precision, on real data (docs/speed.md). It needs data=PATH.
# The solar clock makes the seeds agree closely enough to show a difference of 1 %.
preset: local
seeds: 3
model: {width: 256, heads: 4, clock: solar}
training: {length: 1000 steps, batch: 4, learning_rate: 1.0e-3, final_learning_rate: 1.0e-5, validations: 2}
machine: {threads: 1, memory_gb: 4}
runs:
  bf16: {training: {precision: bf16}}
  int8: {training: {precision: int8}}
report:
  tables: {recipe: [bf16, int8]}
