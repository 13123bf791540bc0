# The settings of the paper's 70 runs, from its appendices B to D and the authors' code (Diaconu et al., arXiv 2606.26421).
# A system gets a verdict only if its runs have these. What the paper leaves open is not listed (docs/method.md).

dataset:
  train: [1979, 2019]
  variables:
    [geopotential, temperature, specific_humidity, vertical_velocity, u_component_of_wind, v_component_of_wind,
     2m_temperature, mean_sea_level_pressure, 10m_u_component_of_wind, 10m_v_component_of_wind]
  levels: [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
  statics:
    [land_sea_mask, geopotential_at_surface, angle_of_sub_gridscale_orography, anisotropy_of_sub_gridscale_orography,
     slope_of_sub_gridscale_orography]
  step_hours: 6

# A run has the settings of the run `like`, except those that it gives or lists as `open`. It starts from `parent`.
runs:
  base:
    width: 1536
    depths: [2, 8, 4, 8, 2]
    heads: 16
    window: 15
    patch: 2
    history: 4
    ffn: swiglu
    rope: true
    masked_seams: none
    harmonics_degree: 20
    fourier_position: null
    time_periods: 16
    time_period_hours: [3, 8760]
    dropout: 0.1
    drop_path: 0.1
    sampled_drop_path: false
    noise_channels: 0
    reversible_normalisation: false
    loss: rmse
    members: 1
    length: 20 epochs
    period: null
    rollout: [1, 1]
    batch: 16
    optimiser: muon
    muon_momentum: 0.95
    learning_rate: 2.0e-4
    final_learning_rate: 2.0e-6
    warmup_steps: 500
    weight_decay: 0.15
    gradient_clip: 10
    noise_branch: null
    variable_weights: {2m_temperature: 1}
    surface_weight: 0.1

  # Table 2.
  deep: {like: base, width: 1280, depths: [3, 12, 8, 12, 3]}
  wide: {like: base, width: 2304, depths: [1, 4, 1, 4, 1]}
  no_dropout: {like: base, dropout: 0}
  weight_decay_high: {like: base, weight_decay: 0.2}
  weight_decay_low: {like: base, weight_decay: 0.1}
  no_droppath: {like: base, drop_path: 0}
  more_dropout: {like: base, dropout: 0.2, drop_path: 0.2}
  window_5: {like: base, window: 5}
  patch_1: {like: base, patch: 1}
  gelu: {like: base, ffn: gelu}
  cylinder_mask: {like: base, masked_seams: poles}
  fourier_position: {like: base, harmonics_degree: null, fourier_position: [64, 0.1, 720]}
  no_rope: {like: base, rope: false}
  muon_30: {like: base, length: 30 epochs}
  adamw_35: {like: base, optimiser: adamw, length: 35 epochs}
  adamw_23: {like: base, optimiser: adamw, length: 23 epochs}
  muon_15: {like: base, length: 15 epochs}
  adamw_18: {like: base, optimiser: adamw, length: 18 epochs}
  history_3: {like: base, history: 3}
  history_2: {like: base, history: 2}

  # B.3.4 and B.3.5.
  otter:
    like: base
    parent: base
    <<: &rft {length: 1 epoch, period: [2007, 2019], rollout: [4, 12], batch: 1, warmup_steps: 0, final_learning_rate: 1.0e-9}
    learning_rate: 2.0e-6
  otter_xl: {like: otter, parent: patch_1, patch: 1}
  crps: {like: base, parent: base, loss: crps, members: 2, length: 5 epochs, open: [drop_path]}
  xl_crps: {like: crps, parent: patch_1, patch: 1}
  crps_scratch: {like: crps, parent: null, length: 15 epochs}
  otter_crps_lr1e-06: {like: crps, parent: crps, <<: *rft, learning_rate: 1.0e-6}
  otter_crps_lr2e-06: {like: otter_crps_lr1e-06, learning_rate: 2.0e-6}
  otter_crps_lr5e-06: {like: otter_crps_lr1e-06, learning_rate: 5.0e-6}
  otter_crps_seeds_seed_1: {like: otter_crps_lr5e-06}
  otter_crps_seeds_seed_2: {like: otter_crps_lr5e-06}
  otter_xl_crps_lr1e-06: {like: otter_crps_lr1e-06, parent: xl_crps, patch: 1}
  otter_xl_crps_lr2e-06: {like: otter_crps_lr2e-06, parent: xl_crps, patch: 1}
  otter_xl_crps_lr5e-06: {like: otter_crps_lr5e-06, parent: xl_crps, patch: 1}
  otter_scratch_lr1e-06: {like: otter_crps_lr1e-06, parent: crps_scratch}
  otter_scratch_lr2e-06: {like: otter_crps_lr2e-06, parent: crps_scratch}
  otter_scratch_lr5e-06: {like: otter_crps_lr5e-06, parent: crps_scratch}
  crps_adaln:
    like: crps
    noise_channels: 128
    dropout: 0
    drop_path: 0
    learning_rate: 5.0e-6
    warmup_steps: 3000
    weight_decay: 0
    noise_branch: {optimiser: adamw, learning_rate: 2.0e-4, warmup_steps: 500, weight_decay: 0.1}
  otter_adaln_rollout4-12:
    {like: crps_adaln, parent: crps_adaln, <<: *rft, learning_rate: 2.0e-6, noise_branch: null, open: [weight_decay]}
  otter_adaln_rollout4-8: {like: otter_adaln_rollout4-12, rollout: [4, 8]}
  otter_adaln_rollout4-4: {like: otter_adaln_rollout4-12, rollout: [4, 4]}

  # Figure 12.
  crps_adamw_low: {like: crps, optimiser: adamw, learning_rate: 5.0e-6}
  crps_adamw_medium: {like: crps, optimiser: adamw, learning_rate: 2.0e-5}
  crps_adamw_high: {like: crps, optimiser: adamw}
  crps_muon_low: {like: crps, learning_rate: 5.0e-6}
  crps_muon_medium: {like: crps, learning_rate: 2.0e-5}

  # Figure 13, by its caption.
  adaln_1: {like: crps_adaln, learning_rate: 5.0e-7}
  adaln_2: {like: crps_adaln, learning_rate: 1.0e-6}
  adaln_3: {like: adaln_2, noise_branch: {weight_decay: 0.2}}
  adaln_4: {like: adaln_2, noise_channels: 64, noise_branch: {weight_decay: 0.05}}
  adaln_5: {like: crps_adaln, noise_branch: {learning_rate: 5.0e-4}}
  adaln_7: {like: crps_adaln, noise_channels: 64}
  adaln_8: {like: crps_adaln, learning_rate: 1.0e-5}

  # Appendix D, and Figures 6 and 27.
  acoustics:
    like: fourier_position
    width: 384
    history: 6
    dropout: 0.05
    drop_path: 0.05
    reversible_normalisation: true
    loss: mae
    length: 10 epochs
    batch: 32
    weight_decay: 0.1
    open: [window, variable_weights, surface_weight]
  acoustics_wide_576: {like: acoustics, width: 576, depths: [1, 4, 1, 4, 1]}
  acoustics_wide_640: {like: acoustics, width: 640, depths: [1, 4, 1, 4, 1]}
  acoustics_deep_8: {like: acoustics, width: 320, depths: [3, 8, 8, 8, 3]}
  acoustics_deep_12: {like: acoustics, width: 320, depths: [3, 8, 12, 8, 3]}
  acoustics_weight_decay_low: {like: acoustics, weight_decay: 0.05}
  acoustics_no_droppath: {like: acoustics, drop_path: 0}
  acoustics_no_dropout: {like: acoustics, dropout: 0}
  acoustics_gelu: {like: acoustics, ffn: gelu}
  acoustics_adamw_10: {like: acoustics, optimiser: adamw}
  acoustics_muon_5: {like: acoustics, length: 5 epochs}
  acoustics_adamw_5: {like: acoustics, optimiser: adamw, length: 5 epochs}
  acoustics_muon_15: {like: acoustics, length: 15 epochs}
  acoustics_adamw_15: {like: acoustics, optimiser: adamw, length: 15 epochs}
  acoustics_history_4: {like: acoustics, history: 4}
  acoustics_history_2: {like: acoustics, history: 2}
  acoustics_no_rope: {like: acoustics, rope: false}

# The runs of each system that is not a run itself. The fair CRPS does not depend on the number of members,
# but a pool's does on its share of pairs from one run, so a pool must have `pooled_members` from each.
pooled_members: 3
systems:
  otter_crps: &otter_crps [otter_crps_lr5e-06]
  otter_crps_10_members: *otter_crps
  otter_crps_50_members: *otter_crps
  otter_ensemble: [otter_crps_lr1e-06, otter_crps_lr2e-06, otter_crps_lr5e-06]
  otter_seed_ensemble: [otter_crps_lr5e-06, otter_crps_seeds_seed_1, otter_crps_seeds_seed_2]
  otter_xl_crps: [otter_xl_crps_lr5e-06]
  otter_xl_ensemble: [otter_xl_crps_lr1e-06, otter_xl_crps_lr2e-06, otter_xl_crps_lr5e-06]
  otter_scratch: [otter_scratch_lr5e-06]
  otter_scratch_ensemble: [otter_scratch_lr1e-06, otter_scratch_lr2e-06, otter_scratch_lr5e-06]
  otter_adaln: [otter_adaln_rollout4-12]
  otter_adaln_ensemble: [otter_adaln_rollout4-4, otter_adaln_rollout4-8, otter_adaln_rollout4-12]
  crps_10_members: [crps]
  adaln_10_members: [crps_adaln]
