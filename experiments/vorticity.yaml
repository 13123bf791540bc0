# The recipes on real ERA5 pressure and vorticity together (docs/plus.md). Give the files with --config data=PATH.
preset: local
dataset: {variables: [mean_sea_level_pressure, vorticity]}
report:
  tables: {recipe: [base, plus_quarter]}
