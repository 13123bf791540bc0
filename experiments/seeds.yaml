# plus_quarter against base, over three seeds (docs/plus.md).
preset: gcm
seeds: 3
report:
  tables: {recipe: [base, plus_quarter]}
