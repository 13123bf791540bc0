# The recipes on real ERA5 sea-level pressure (docs/plus.md). Give the file with --config data=PATH.
preset: local
report:
  tables: {recipe: [base, plus_quarter, plus_crps]}
