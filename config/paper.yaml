# The paper's experiments. This file is complete; the other presets override parts of it.
# "Assumed" marks a value that the paper and the authors' code leave unspecified (docs/method.md).

dataset:
  sources:                      # the first is the default; choose with --config source=NAME, or give data=PATH
    ready: gs://weatherbench2/datasets/era5/1959-2023_01_10-6h-240x121_equiangular_with_poles_conservative.zarr
    native: gs://weatherbench2/datasets/era5/1959-2023_01_10-wb13-6h-1440x721_with_derived_variables.zarr
  period: [1979, 2021]          # what is downloaded and stored
  subperiods: null              # a list of periods: only those parts of it
  split:                        # null: by `fractions` of the record. A new split downloads nothing
    train: [1979, 2019]
    validation: 2021            # the authors validate on the test year
    test: 2020
  fractions: [0.73, 0.09, 0.18]
  grid: 240x121
  step_hours: 6
  variables:
    - geopotential
    - temperature
    - specific_humidity
    - vertical_velocity
    - u_component_of_wind
    - v_component_of_wind
    - 2m_temperature
    - mean_sea_level_pressure
    - 10m_u_component_of_wind
    - 10m_v_component_of_wind
  levels: [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
  statics:
    - land_sea_mask
    - geopotential_at_surface
    - angle_of_sub_gridscale_orography
    - anisotropy_of_sub_gridscale_orography
    - slope_of_sub_gridscale_orography
  member: null                  # the member to take from files that hold an ensemble
  jump_factor: 2                # a step below this many times the median step is never a jump
  max_bad_fraction: 0.05        # stop if more of the frames are bad
  revision: 0                   # raise it to read a URL again
  # Resources.
  slices: null                  # jobs; null: one for each year to download, or for each 4 GB of files
  download_on_login_node: true
  read_attempts: 8

# Tasks besides the weather, in The Well's format (docs/acoustics.md). Each gives a table and a figure.
tasks:
  acoustics:
    enabled: true
    dataset: acoustic_scattering_inclusions   # or ..._discontinuous, ..._maze
    source: https://sdsc-users.flatironinstitute.org/~polymathic/data/the_well/datasets   # or a directory
    simulation: null            # used where source is null
    logarithmic: [density]      # it spans up to six orders of magnitude
    scored_trajectories: null   # a number: that many, spread over the test split
    rollout_start: 17           # the frame at which the paper's rollouts begin; null: only The Well's protocol
    revision: 0                 # raise it to download the source again

model:
  width: 1536
  depths: [2, 8, 4, 8, 2]       # one unit is two layers, unshifted then shifted
  heads: 16
  window: 15                    # null: the size that pads the grid least
  patch: 2                      # the kernel is (patch + 1, patch); assumed for patch 1
  history: 4                    # input frames
  ffn: swiglu                   # or gelu
  rope: true
  masked_seams: none            # shifted windows wrap around; or poles, or all
  harmonics_degree: 20          # null: no absolute position
  time_periods: 16
  time_period_hours: [3, 8760]  # shortest and longest
  dropout: 0.1
  drop_path: 0.1
  drop_path_group: 4            # samples that skip a layer together
  noise_channels: 0             # above 0: members differ by AdaLN noise
  reversible_normalisation: false   # true: each sample is divided by the RMS of its input frames
  # Not in the paper (docs/plus.md).
  scaled_output: false          # the output is in units of a step's typical change, and starts at zero
  history_differences: false    # earlier frames are given as changes, in the same units
  clock: geometric              # the periods above; or solar: the local time of day, and the season
  # As in the authors' code. `otter import` sets them (docs/released.md).
  harmonics_rows: centres       # of the patches; or poles: evenly from pole to pole
  fourier_position: null        # in place of the harmonics: [periods, shortest, longest in degrees]
  sampled_drop_path: false      # true: members of a forecast also differ by DropPath
  # A custom network instead of the U-Net (docs/extending.md).
  network: null                 # for example, mine.py:Net
  options: {}                   # its keyword arguments

# Pretraining. Every other stage lists how it differs.
training:
  loss: rmse                    # or mae, crps, or a custom loss, such as mine.py:loss
  members: 1
  length: 20 epochs             # or, for example, 1500 steps
  period: null                  # a part of the training period
  rollout: [1, 1]               # steps at the start and at the end
  rollout_from: 0               # above 0: the fraction of the steps before the rollout grows
  batch: 16
  optimiser: muon               # or adamw
  muon_embedding: false         # true, as in the recipe `plus`: Muon updates the patch embedding too
  learning_rate: 2.0e-4
  final_learning_rate: 2.0e-6
  warmup_steps: 500             # a quarter of the run, where it would be over two thirds
  decay: cosine                 # or, as in the recipe `plus`, late: constant, then linear over the second half
  weight_decay: 0.15
  noise_branch: null            # AdaLN's own optimiser, learning_rate, warmup_steps and weight_decay
  muon_momentum: 0.95
  adam_betas: [0.9, 0.95]
  gradient_clip: 10
  variable_weights: {2m_temperature: 1}   # others: 1 in the upper air, surface_weight at the surface
  surface_weight: 0.1
  precision: bf16               # or int8, fp8 or float32. Old GPUs and many CPUs use float32 anyway (docs/speed.md)
  compile: false                # true: torch.compile, for a custom network
  drop_parent_channels: false   # true: allow fine-tuning on data that lacks some of the parent's fields
  validations: 20
  validation_starts: 128
  validation_leads: 1
  calibration_leads: 0          # above 0: an ensemble's spread is fitted to its validation error, this far ahead
  seed: 0

stages:
  pretrain: {}
  rft:
    learning_rates: [1.0e-6, 2.0e-6, 5.0e-6]
    training: &rft
      length: 1 epoch
      period: [2007, 2019]
      rollout: [4, 12]
      batch: 1
      final_learning_rate: 1.0e-9
      warmup_steps: 0
      validations: 4
      validation_leads: 12
  crps:
    model: {drop_path: 0}       # assumed
    training: &crps {loss: crps, members: 2, length: 5 epochs}
  adaln:
    model: {dropout: 0, drop_path: 0}
    training:
      <<: *crps
      learning_rate: 5.0e-6
      warmup_steps: 3000
      weight_decay: 0
      noise_branch: {optimiser: adamw, learning_rate: 2.0e-4, warmup_steps: 500, weight_decay: 0.1}
  crps_rft:
    learning_rates: [1.0e-6, 2.0e-6, 5.0e-6]
    training: {<<: *rft, loss: crps, members: 2}
  acoustics:
    model:
      width: 384
      depths: [2, 8, 4, 8, 2]
      heads: 16
      window: 16                # assumed
      history: 6
      harmonics_degree: null
      fourier_position: &fourier [64, 0.1, 720]
      dropout: 0.05
      drop_path: 0.05
      reversible_normalisation: true
    training: {loss: mae, length: 10 epochs, batch: 32, weight_decay: 0.1, period: null, surface_weight: 1}
  plus:                         # this and the next two are ours
    model: &plus_model {scaled_output: true, clock: solar, drop_path: 0}
    training: &plus_training {decay: late, muon_embedding: true, rollout: [1, 4], rollout_from: 0.8}
  plus_short:                   # three epochs leave dropout no overfitting to prevent
    model: {<<: *plus_model, dropout: 0}
    training: *plus_training
  plus_crps:
    model: {dropout: 0.1}
    training: {<<: *plus_training, loss: crps, members: 2, rollout: [1, 8], rollout_from: 0.7, calibration_leads: 40}

# A row inherits its parent's model, and the parent row's `machine` and `cluster`. Set a row to null to disable it.
# A row with `sweep: {model.width: [32, 64]}` trains one trial per value, and refers to the best trial (docs/workflow.md).
# With `choose`, it refers to the trial with those values instead. The other presets have other rates, and so take the best.
# A row with `weights: PATH` or `weights: hf://org/name@revision` is imported instead of trained (docs/released.md).
runs:
  base: {label: Base}
  otter: {label: Otter, stage: rft, parent: base, choose: &rft_rate {training.learning_rate: 2.0e-6}}
  crps: {label: CRPS before RFT, stage: crps, parent: base}
  otter_crps: {label: Otter CRPS, stage: crps_rft, parent: crps, choose: &crps_rate {training.learning_rate: 5.0e-6}}
  otter_xl: {label: Otter-XL, stage: rft, parent: patch_1, choose: *rft_rate}
  xl_crps: {label: XL CRPS before RFT, stage: crps, parent: patch_1}
  otter_xl_crps: {label: Otter-XL CRPS, stage: crps_rft, parent: xl_crps, choose: *crps_rate}
  otter_crps_seeds:
    label: Otter CRPS
    stage: crps_rft
    parent: crps
    requires: otter_crps        # disabling that row disables this one
    training: {learning_rate: 5.0e-6}   # assumed
    sweep: {training.seed: [0, 1, 2]}
    choose: {training.seed: 0}
    tags: &aside [alternative]
  otter_scratch: {label: Otter CRPS from scratch, stage: crps_rft, parent: crps_scratch, choose: *crps_rate, tags: *aside}
  otter_adaln:
    label: Otter CRPS with AdaLN
    stage: crps_rft
    parent: crps_adaln
    training: {learning_rate: 2.0e-6}
    sweep: {training.rollout: [[4, 4], [4, 8], [4, 12]]}
    choose: {training.rollout: [4, 12]}
    tags: *aside
  # Figure 12. Its sixth run is `crps`.
  crps_adamw_low:
    <<: &study {stage: crps, parent: base, requires: crps, scoring: {members: 10, lead_hours: 72}, tags: *aside}
    label: CRPS, AdamW, low rate
    training: {optimiser: adamw, learning_rate: 5.0e-6}
  crps_adamw_medium: {<<: *study, label: "CRPS, AdamW, medium rate", training: {optimiser: adamw, learning_rate: 2.0e-5}}
  crps_adamw_high: {<<: *study, label: "CRPS, AdamW, high rate", training: {optimiser: adamw}}
  crps_muon_low: {<<: *study, label: "CRPS, Muon, low rate", training: {learning_rate: 5.0e-6}}
  crps_muon_medium: {<<: *study, label: "CRPS, Muon, medium rate", training: {learning_rate: 2.0e-5}}
  # Figure 13, from left to right. Its sixth run is `crps_adaln`.
  adaln_1:
    <<: &adaln {<<: *study, stage: adaln, requires: crps_adaln, model: {noise_channels: 128}}
    label: AdaLN 1
    training: {learning_rate: 5.0e-7}
  adaln_2: {<<: *adaln, label: AdaLN 2, training: {learning_rate: 1.0e-6}}
  adaln_3: {<<: *adaln, label: AdaLN 3, training: {learning_rate: 1.0e-6, noise_branch: {weight_decay: 0.2}}}
  adaln_4: {<<: *adaln, label: AdaLN 4, model: {noise_channels: 64}, training: {learning_rate: 1.0e-6, noise_branch: {weight_decay: 0.05}}}
  adaln_5: {<<: *adaln, label: AdaLN 5, training: {noise_branch: {learning_rate: 5.0e-4}}}
  adaln_7: {<<: *adaln, label: AdaLN 7, model: {noise_channels: 64}}
  adaln_8: {<<: *adaln, label: AdaLN 8, training: {learning_rate: 1.0e-5}}
  acoustics: {label: Otter, task: acoustics, stage: acoustics}
  acoustics_masked: {label: "Otter, seams masked", task: acoustics, stage: acoustics, model: {masked_seams: all}, ours: true}
  # Our recipe (docs/plus.md). These lengths give it all, a half and a quarter of base's FLOPs.
  plus: {label: Plus (ours), stage: plus, factors: {length: 0.64}, ours: true, against: base, tags: [alternative]}
  plus_half: {label: Plus-half (ours), stage: plus, factors: {length: 0.32}, ours: true, against: base, tags: [alternative]}
  plus_quarter: {label: Plus-quarter (ours), stage: plus_short, factors: {length: 0.16}, ours: true, against: base}
  plus_rft: {label: Plus RFT (ours), stage: rft, parent: plus_quarter, factors: {length: 0.25}, ours: true}
  plus_crps: {label: Plus CRPS (ours), stage: plus_crps, parent: plus_quarter, factors: {length: 0.125}, ours: true}
  plus_xl: {label: Plus-XL (ours), stage: plus_short, parent: plus_quarter, model: {patch: 1}, factors: {length: 0.16}, ours: true, tags: [xl]}
  plus_xl_rft: {label: Plus-XL RFT (ours), stage: rft, parent: plus_xl, factors: {length: 0.4}, ours: true}
  plus_xl_crps: {label: Plus-XL CRPS (ours), stage: plus_crps, parent: plus_xl, factors: {length: 0.125}, ours: true}

plus: false                     # true: `all` trains the rows marked `ours`, and shows them
xl: true                        # false: skip the rows tagged xl, and their descendants
on_code_change: stop            # or rerun: redo what an edit of the source outdates, even over one device-hour

ablations:
  wide: {label: Wide, model: {width: 2304, depths: [1, 4, 1, 4, 1]}}
  deep: {label: Deep, model: {width: 1280, depths: [3, 12, 8, 12, 3]}}
  no_dropout: {label: No dropout, model: {dropout: 0}}
  no_droppath: {label: No DropPath, model: {drop_path: 0}}
  more_dropout: {label: More dropout, model: {dropout: 0.2, drop_path: 0.2}}
  window_5: {label: Small window, model: {window: 5}}
  patch_1: {label: Half the patch (XL), model: {patch: 1}, tags: [xl]}
  gelu: {label: GELU, model: {ffn: gelu}}
  cylinder_mask: {label: Cylinder mask, model: {masked_seams: poles}}
  no_rope: {label: No RoPE, model: {rope: false}}
  fourier_position: {label: Fourier position, model: {harmonics_degree: null, fourier_position: *fourier}}
  weight_decay_high: {label: More weight decay, training: {weight_decay: 0.2}}
  weight_decay_low: {label: Less weight decay, training: {weight_decay: 0.1}}
  muon_15: {label: "Muon, shorter", training: {length: 15 epochs}}
  muon_30: {label: "Muon, longer", training: {length: 30 epochs}}
  adamw_18: {label: "AdamW, shorter", training: {optimiser: adamw, length: 18 epochs}}   # assumed: the paper says Adam
  adamw_23: {label: "AdamW, equal cost", training: {optimiser: adamw, length: 23 epochs}}
  adamw_35: {label: "AdamW, longer", training: {optimiser: adamw, length: 35 epochs}}
  history_3: {label: Three input frames, model: {history: 3}}
  history_2: {label: Two input frames, model: {history: 2}}
  crps_adaln: {label: AdaLN noise, against: crps, stage: adaln, parent: base, model: {noise_channels: 128}}
  crps_scratch: {label: CRPS from scratch, against: crps, stage: crps, training: {length: 15 epochs, learning_rate: 2.0e-4}}
  acoustics_wide_576:
    <<: &acoustic {task: acoustics, stage: acoustics, against: acoustics}
    label: Wide
    model: {width: 576, depths: [1, 4, 1, 4, 1]}
  acoustics_wide_640: {<<: *acoustic, label: Wider, model: {width: 640, depths: [1, 4, 1, 4, 1]}}
  acoustics_deep_8: {<<: *acoustic, label: Deep, model: {width: 320, depths: [3, 8, 8, 8, 3]}}
  acoustics_deep_12: {<<: *acoustic, label: Deeper, model: {width: 320, depths: [3, 8, 12, 8, 3]}}
  acoustics_weight_decay_low: {<<: *acoustic, label: Less weight decay, training: {weight_decay: 0.05}}
  acoustics_no_droppath: {<<: *acoustic, label: No DropPath, model: {drop_path: 0}}
  acoustics_no_dropout: {<<: *acoustic, label: No dropout, model: {dropout: 0}}
  acoustics_gelu: {<<: *acoustic, label: GELU, model: {ffn: gelu}}
  acoustics_adamw_10: {<<: *acoustic, label: AdamW, training: {optimiser: adamw}}
  acoustics_muon_5: {<<: *acoustic, label: "Muon, shorter", factors: {length: 0.5}}
  acoustics_adamw_5: {<<: *acoustic, label: "AdamW, shorter", training: {optimiser: adamw}, factors: {length: 0.5}}
  acoustics_muon_15: {<<: *acoustic, label: "Muon, longer", factors: {length: 1.5}}
  acoustics_adamw_15: {<<: *acoustic, label: "AdamW, longer", training: {optimiser: adamw}, factors: {length: 1.5}}
  acoustics_history_4: {<<: *acoustic, label: Four input frames, model: {history: 4}}
  acoustics_history_2: {<<: *acoustic, label: Two input frames, model: {history: 2}}
  acoustics_no_rope: {<<: *acoustic, label: No RoPE, model: {rope: false}}

seeds: 1                        # for each ablation, unless its row says otherwise

members: 5                      # scored from one CRPS run, unless its row's `scoring` says otherwise
ensembles:                      # `members` from each trial of a row, or with `pooled: false` from its single model
  otter_ensemble: {label: Otter deep ensemble, of: otter_crps, members: 3}
  otter_xl_ensemble: {label: Otter-XL deep ensemble, of: otter_xl_crps, members: 3}
  otter_seed_ensemble: {label: Otter seed ensemble, of: otter_crps_seeds, members: 3}
  otter_scratch_ensemble: {label: Deep ensemble from scratch, of: otter_scratch, members: 3}
  otter_adaln_ensemble: {label: Deep ensemble with AdaLN, of: otter_adaln, members: 3}
  otter_crps_10_members: {label: "Otter CRPS, 10 members", of: otter_crps, pooled: false, members: 10, lead_hours: 78}
  otter_crps_50_members: {label: "Otter CRPS, 50 members", of: otter_crps, pooled: false, members: 50, lead_hours: 78}
  crps_10_members: {label: "CRPS, Muon, high rate", of: crps, pooled: false, members: 10, lead_hours: 72}
  adaln_10_members: {label: AdaLN 6, of: crps_adaln, pooled: false, members: 10, lead_hours: 72}

# Stored forecasts from any source, each scored as a system (docs/scoring.md). For example,
# mine: {path: my_forecasts/, label: My model, a100_days: 12}
forecasts: {}

# For `snakemake released`: the authors' models on the test period. `model` gives a size to `otter plan`.
released:
  otter: {weights: hf://jonasscholz/otter, label: Otter (authors' weights)}
  otter_xl: {weights: hf://jonasscholz/otter-xl, label: Otter-XL (authors' weights), model: {patch: 1}}
  otter_xl_crps:
    weights: hf://jonasscholz/otter-xl-crps
    label: Otter-XL CRPS (authors' weights)
    members: 10                 # as they validated it
    model: {patch: 1}

# WeatherBench 2's protocol (docs/scoring.md). A change scores every system again, and trains nothing.
scoring:
  lead_hours: 240               # shortened where the test period is too short for it
  start_hours: [0, 12]          # UTC; null: every frame
  most_starts: null             # a number: that many, spread over the test period
  regions:                      # also `europe: true`, or `alps: {latitude: [43, 49], longitude: [5, 17]}`
    global: [-90, 90]
    tropics: [-20, 20]
    northern-hemisphere: [20, 90]
    southern-hemisphere: [-90, -20]
  headline:                     # the channels used for gains and figures, where the data has them
    Z500: geopotential_500
    Q700: specific_humidity_700
    T850: temperature_850
    U850: u_component_of_wind_850
    V850: v_component_of_wind_850
    T2m: 2m_temperature
    MSLP: mean_sea_level_pressure
    U10: 10m_u_component_of_wind
    V10: 10m_v_component_of_wind
  detail_hours: [24, 72, 240]   # leads of the spectra and maps
  seed: 0                       # of the ensemble members
  brier_quantiles: null         # of ensembles; null: 0.01, 0.1, 0.9 and 0.99 in new scores; []: none
  jobs: 4                       # for each system; a resource
  batch: 4                      # starts forecast at once; a resource

# Tables and figures (docs/figures.md). A change redraws them, and nothing is scored again.
report:
  era5: true                    # whether the data is ERA5, as the rivals' truth is
  rivals: published             # the shipped scores; or a directory or URL of WeatherBench 2's result files, a CSV, or null
  rivals_grid: 240x121
  rivals_year: 2020
  reference: null               # the system that gains are measured from; null: the IFS, else persistence
  rmse_gain_hours: [24, 72]
  crps_gain_hours: [24, 240]    # whole days only
  bootstrap_days: 14            # length of a block of starts
  bootstrap_samples: 2000
  a100_factors: {A100: 1, H100: 2.85, H200: 3.2, V100: 0.5}   # A100-days in a day on this device, unless rehearsals measured it
  tolerance:
    gain_points: 0.5            # percentage points
    ablation_share: 0.25        # of the paper's gain, where that is more than gain_points
    cost_share: 0.15
    spread_skill: 0.03
    vrmse_share: 0.25           # of the paper's VRMSE on acoustics
  paper_items: true             # false: `all` omits table_N, figure_N and reproduction.pdf
  # The systems that each output shows: a list, all, or null to skip the output. table_N and figure_N take these too.
  tables:
    deterministic: [base, otter, patch_1, otter_xl]
    probabilistic: [crps, otter_crps, otter_ensemble, xl_crps, otter_xl_crps, otter_xl_ensemble]
    ablation: all               # of the ablations
    learning_rates: all         # of the rows with several learning rates
    cost: all
    reproduction: all
    # recipe: [base, plus]      # without a list: base, and our rows that have no parent
  figures:
    pareto: [otter, otter_xl, otter_crps, otter_ensemble, otter_xl_crps, otter_xl_ensemble]   # also figure_1
    rmse: [base, otter, otter_xl]
    crps: [otter_crps, otter_ensemble, otter_xl_ensemble]
    acc: [base, otter, otter_xl]
    spread_skill: [otter_crps, otter_ensemble, otter_xl_ensemble]
    scorecard: [base, otter, otter_xl]
    ablations: all
    spectra: [base, otter, otter_xl, otter_crps]
    scaling: [base, wide, deep, patch_1]   # rows with a sweep are added
    training: [otter, otter_xl, otter_crps]
    maps: [otter]
    steps: [base, plus, plus_half, plus_quarter]
  export: {starts: 16, channels: headline}   # of forecasts/<system>.zarr; null and all for everything
  crosscheck: otter_crps        # the system that the weatherbench2 package scores again, if installed

# Resources. Changing them retrains nothing.
machine:
  gpus: 1                       # for each training job; a job spans nodes if one node has too few
  threads: 8                    # for each GPU, or for a job on the CPU
  memory_gb: 64                 # host memory for each GPU, or for a job on the CPU
  needs_gpu: true               # refuse to train on a CPU
  micro_batch: null             # null: the largest that fits in device memory
  fused_kernels: true           # false: train, score and forecast with eager PyTorch
  checkpoint_minutes: 30

# For `--profile slurm` (docs/cluster.md). null: the cluster's default.
cluster:
  account: null
  partition: null
  gpu_partition: null           # if GPU jobs need a different partition
  qos: null
  gpu_qos: null                 # if GPU jobs need another
  gpu: a100                     # as in --gres=gpu:a100:1, for example a100-80gb or h100; null: any
  constraint: null              # of GPU jobs, on sites that distinguish 40 from 80 GB cards by a feature
  gpus_per_node: 4
  wall_hours: 24
  warning_minutes: 10           # a job saves and requeues itself this long before its time limit
  request_memory: true          # false for sites that forbid --mem
  sbatch: []                    # further options, such as [--reservation=mine]
  scratch: null                 # a shared directory for the prepared data; null: under results/
