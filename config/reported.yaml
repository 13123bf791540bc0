# The numbers that the paper reports (Diaconu et al., arXiv 2606.26421). None of them is measured here.
# `system` names the row of this project that reproduces a model; `published` names a rival in
# WeatherBench 2's result files. Gains are in percent. The figures' points and curves are in published/.

grid: 240x121
year: 2020
headline: [Z500, Q700, T850, U850, V850, T2m, MSLP, U10, V10]
gain_hours: {rmse: [24, 72], crps: [24, 240]}
study_hours: [24, 72]           # of Figures 12 and 13

deterministic:                  # Table 1: RMSE gain over IFS HRES, 24-72 h
  - {label: IFS HRES, published: hres, architecture: Numerical, degrees: 0.1, gain: 0}
  - {label: Pangu-Weather, published: pangu, architecture: 3D Earth-specific transformer, degrees: 0.25,
     parameters: 2.56e+8, a100_days: 1440, gain: 5.84}
  - {label: FuXi, published: fuxi, architecture: Cascade U-transformer, degrees: 0.25,
     parameters: 1.5e+9, a100_days: 26, gain: 14.44}
  - {label: NeuralGCM, published: neuralgcm_hres, architecture: Hybrid of dynamics and a network, degrees: 0.7,
     parameters: 3.11e+7, a100_days: 8064, gain: 14.61}
  - {label: GraphCast, published: graphcast, architecture: Multi-mesh GNN, degrees: 0.25,
     parameters: 3.67e+7, a100_days: 1344, gain: 16.32, gain_24h: 14.6}
  - {label: Keisler, published: keisler, architecture: Icosahedral GNN, degrees: 1.0,
     parameters: 6.7e+6, a100_days: 5.5, gain: -15.27}
  - {label: Stormer ENS, published: stormer_ens_mean, architecture: Vision transformer (ensemble), degrees: 1.5,
     parameters: 3.0e+8, a100_days: 128, gain: 6.11}
  - {label: NeuralGCM ENS (mean), published: neuralgcm_ens_mean, architecture: Hybrid of dynamics and a network,
     degrees: 1.4, parameters: 1.83e+7, a100_days: 7680, gain: 7.79}
  - {label: ArchesWeather-Mx4, published: arches_weather_mx4, architecture: Swin U-Net (ensemble), degrees: 1.5,
     parameters: 8.4e+7, a100_days: 20, gain: 8.86, gain_24h: 5.3}
  - {label: Otter, system: otter, architecture: Constant-width 2D Swin U-Net, degrees: 1.5,
     parameters: 1.5e+9, a100_days: 3, under_a100_days: 3.5, gain: 11.54, gain_24h: 9.6}
  - {label: Otter-XL, system: otter_xl, architecture: Constant-width 2D Swin U-Net, degrees: 1.5,
     parameters: 1.5e+9, a100_days: 10, gain: 16.12, gain_24h: 14.9}

probabilistic:                  # Figures 1b, 4 and 5: CRPS gain over IFS ENS, days 1-10
  - {label: IFS ENS, published: ens, gain: 0}
  - {label: GenCast, published: gencast, degrees: 0.25, a100_days: 320, gain: 7.5}
  - {label: ArchesWeatherGen, published: arches_weather_gen, degrees: 1.5, a100_days: 22.5, gain: 5.35}
  # The cost is Table 1's. Figure 1b plots half of it.
  - {label: NeuralGCM ENS, published: neuralgcm_ens, degrees: 1.4, a100_days: 7680, gain: 2.88}
  - {label: Otter CRPS, system: otter_crps, degrees: 1.5, a100_days: 6, gain: 4.7, spread_skill: 0.90}
  - {label: Otter deep ensemble, system: otter_ensemble, degrees: 1.5, a100_days: 8, under_a100_days: 8,
     gain: 6.1, spread_skill: 0.94}
  - {label: Otter seed ensemble, system: otter_seed_ensemble, degrees: 1.5, a100_days: 8, gain: 6.4,
     spread_skill: 0.94}
  - {label: Otter from scratch, system: otter_scratch, degrees: 1.5, a100_days: 6, gain: 5.0, spread_skill: 0.93}
  - {label: Deep ensemble from scratch, system: otter_scratch_ensemble, degrees: 1.5, a100_days: 8, gain: 6.2,
     spread_skill: 0.96}
  - {label: Otter AdaLN, system: otter_adaln, degrees: 1.5, a100_days: 7, gain: 4.0, spread_skill: 0.95}
  - {label: AdaLN deep ensemble, system: otter_adaln_ensemble, degrees: 1.5, a100_days: 10, gain: 4.3,
     spread_skill: 0.96}
  - {label: Otter-XL CRPS, system: otter_xl_crps, degrees: 1.5, a100_days: 19, gain: 8.4, spread_skill: 0.93}
  - {label: Otter-XL deep ensemble, system: otter_xl_ensemble, degrees: 1.5, a100_days: 29, gain: 9.7,
     spread_skill: 0.95}

other_models:                   # in Figure 1a only
  arches_weather_m: ArchesWeather-M
  arches_weather_s: ArchesWeather-S

pipelines:                      # each stage's own cost, and the CRPS gain over days 1-10 after it
  otter_ensemble:
    item: figure_7
    stages:
      - {label: Deterministic training, system: base, a100_days: 2.7}
      - {label: CRPS fine-tuning, system: crps, a100_days: 1.2, gain: 0.0, training_loss: 0.27}
    pooled:
      - {label: RFT at 1e-6, a100_days: 1, gain: 4.5}
      - {label: RFT at 2e-6, a100_days: 1, gain: 4.6}
      - {label: RFT at 5e-6, a100_days: 1, gain: 4.7}
  otter_scratch_ensemble:
    item: figure_8
    stages:
      - {label: CRPS training from scratch, system: crps_scratch, a100_days: 5, gain: 1.2, training_loss: 0.29}
    pooled:
      - {label: RFT at 1e-6, a100_days: 1, gain: 4.5}
      - {label: RFT at 2e-6, a100_days: 1, gain: 4.8}
      - {label: RFT at 5e-6, a100_days: 1, gain: 5.0}

studies:                        # CRPS gain and spread/skill over days 1-3, with 10 members
  figure_12:
    crps_adamw_low: {label: "AdamW, 5e-6", gain: 4.26, spread_skill: 0.91}
    crps_adamw_medium: {label: "AdamW, 2e-5", gain: 8.30, spread_skill: 1.05}
    crps_adamw_high: {label: "AdamW, 2e-4", gain: 8.19, spread_skill: 0.98}
    crps_muon_low: {label: "Muon, 5e-6", gain: 8.30, spread_skill: 0.85}
    crps_muon_medium: {label: "Muon, 2e-5", gain: 8.82, spread_skill: 0.92}
    crps_10_members: {label: "Muon, 2e-4", gain: 9.02, spread_skill: 0.87}
  figure_13:                    # noise channels, the backbone's rate, the noise branch's rate and weight decay
    adaln_1: {label: "AdaLN 128, 5e-7, 2e-4, 0.1", gain: 6.46, spread_skill: 0.969}
    adaln_2: {label: "AdaLN 128, 1e-6, 2e-4, 0.1", gain: 6.70, spread_skill: 0.949}
    adaln_3: {label: "AdaLN 128, 1e-6, 2e-4, 0.2", gain: 6.42, spread_skill: 0.940}
    adaln_4: {label: "AdaLN 64, 1e-6, 2e-4, 0.05", gain: 6.83, spread_skill: 0.937}
    adaln_5: {label: "AdaLN 128, 5e-6, 5e-4, 0.1", gain: 6.82, spread_skill: 0.957}
    adaln_10_members: {label: "AdaLN 128, 5e-6, 2e-4, 0.1", gain: 6.91, spread_skill: 0.932}
    adaln_7: {label: "AdaLN 64, 5e-6, 2e-4, 0.1", gain: 6.88, spread_skill: 0.932}
    adaln_8: {label: "AdaLN 128, 1e-5, 2e-4, 0.1", gain: 6.12, spread_skill: 0.912}

ablation_groups:                # each with the base model's setting, in the order of Table 2
  Backbone: "D = 1536, [2, 8, 4]"
  Regularisation: "Weight decay 0.15, dropout 0.1, DropPath 0.1"
  Window: Window 15
  Patch: Patch 2
  Feed-forward: SwiGLU
  Attention mask: No mask
  Position: Harmonics + RoPE
  Optimisation: "Muon, 20 epochs"
  History: 4 frames

ablations:                      # against base: relative cost, RMSE gain at 24 h (Table 2) and over 6-24 h (Figure 3)
  deep: {group: Backbone, label: "D = 1280, [3, 12, 8]", cost: 1.13, gain: 0.17, gain_6_to_24h: 0.41}
  wide: {group: Backbone, label: "D = 2304, [1, 4, 1]", cost: 1.00, gain: -0.05, gain_6_to_24h: -0.92}
  no_dropout: {group: Regularisation, label: No dropout, cost: 1.00, gain: -17.61, gain_6_to_24h: -14.3}
  weight_decay_high: {group: Regularisation, label: Weight decay 0.2, cost: 1.00, gain: 0.00, gain_6_to_24h: -0.10}
  weight_decay_low: {group: Regularisation, label: Weight decay 0.1, cost: 1.00, gain: 0.14, gain_6_to_24h: 0.00}
  no_droppath: {group: Regularisation, label: No DropPath, cost: 1.09, gain: -0.96, gain_6_to_24h: -0.09}
  more_dropout: {group: Regularisation, label: Dropout and DropPath 0.2, cost: 0.93, gain: -0.51, gain_6_to_24h: -2.20}
  window_5: {group: Window, label: Window 5, cost: 1.02, gain: -1.03, gain_6_to_24h: -1.58}
  patch_1: {group: Patch, label: Patch 1 (XL), cost: 3.25, gain: 5.28}
  gelu: {group: Feed-forward, label: GELU, cost: 1.00, gain: -2.28, gain_6_to_24h: -2.69}
  cylinder_mask: {group: Attention mask, label: Cylinder mask, cost: 1.07, gain: 0.17, gain_6_to_24h: 0.09}
  fourier_position: {group: Position, label: Fourier + RoPE, cost: 1.00, gain: 0.18, gain_6_to_24h: 0.02}
  no_rope: {group: Position, label: No RoPE, cost: 0.99, gain: -1.18, gain_6_to_24h: -1.63}
  muon_30: {group: Optimisation, label: "Muon, 30 epochs", cost: 1.50, gain: 0.23, gain_6_to_24h: 0.84}
  adamw_35: {group: Optimisation, label: "AdamW, 35 epochs", cost: 1.58, gain: 0.14, gain_6_to_24h: 0.37}
  adamw_23: {group: Optimisation, label: "AdamW, 23 epochs", cost: 1.00, gain: -0.24, gain_6_to_24h: -0.87}
  muon_15: {group: Optimisation, label: "Muon, 15 epochs", cost: 0.75, gain: -0.02, gain_6_to_24h: -0.89}
  adamw_18: {group: Optimisation, label: "AdamW, 18 epochs", cost: 0.80, gain: -0.75, gain_6_to_24h: -2.04}
  history_3: {group: History, label: 3 frames, cost: 1.00, gain: -0.20, gain_6_to_24h: -0.20}
  history_2: {group: History, label: 2 frames, cost: 1.00, gain: -0.65, gain_6_to_24h: -0.60}

acoustics:                      # section 5: VRMSE. The paper quotes Walrus's.
  dataset: acoustic_scattering_inclusions
  a100_days: 2
  otter: 0.0030                 # after one step
  walrus: 0.0089
  rollouts:
    - {steps: [1, 20], otter: 0.020, walrus: 0.043}
    - {steps: [21, 60], otter: 0.113, walrus: 0.1427}
  ablation_groups:
    Backbone: "D = 384, [2, 8, 4]"
    Regularisation: "Weight decay 0.1, dropout 0.05, DropPath 0.05"
    Feed-forward: SwiGLU
    Optimisation: "Muon, 10 epochs"
    History: 6 frames
    Position: Fourier + RoPE
  ablations:                    # relative cost, and the gain after one step (Figure 6) and in a rollout (Figure 27)
    acoustics_wide_576: {group: Backbone, label: "D = 576, [1, 4, 1]", cost: 0.92, gain: -4.72, rollout_gain: -4.93}
    acoustics_wide_640: {group: Backbone, label: "D = 640, [1, 4, 1]", cost: 0.99, gain: -5.87, rollout_gain: 4.93}
    acoustics_deep_8: {group: Backbone, label: "D = 320, [3, 8, 8]", cost: 1.21, gain: -3.89, rollout_gain: -1.72}
    acoustics_deep_12: {group: Backbone, label: "D = 320, [3, 8, 12]", cost: 1.25, gain: -22.42, rollout_gain: -4.56}
    acoustics_weight_decay_low:
      {group: Regularisation, label: Weight decay 0.05, cost: 1.00, gain: -3.01, rollout_gain: -49.4}
    acoustics_no_droppath: {group: Regularisation, label: No DropPath, cost: 1.18, gain: 6.76, rollout_gain: 0.84}
    acoustics_no_dropout: {group: Regularisation, label: No dropout, cost: 0.94, gain: -33.24, rollout_gain: -23.59}
    acoustics_gelu: {group: Feed-forward, label: GELU, cost: 1.00, gain: -23.13, rollout_gain: -71.5}
    acoustics_adamw_10: {group: Optimisation, label: "AdamW, 10 epochs", cost: 0.95, gain: -29.55, rollout_gain: 18.09}
    acoustics_muon_5: {group: Optimisation, label: "Muon, 5 epochs", cost: 0.50, gain: -51.7, rollout_gain: -40.1}
    acoustics_adamw_5: {group: Optimisation, label: "AdamW, 5 epochs", cost: 0.48, gain: -77.0, rollout_gain: -3.90}
    acoustics_muon_15: {group: Optimisation, label: "Muon, 15 epochs", cost: 1.50, gain: 1.81, rollout_gain: -69.9}
    acoustics_adamw_15: {group: Optimisation, label: "AdamW, 15 epochs", cost: 1.42, gain: -10.57, rollout_gain: -7.70}
    acoustics_history_4: {group: History, label: 4 frames, cost: 1.00, gain: -15.29, rollout_gain: -36.6}
    acoustics_history_2: {group: History, label: 2 frames, cost: 1.00, gain: -3.52, rollout_gain: -24.64}
    acoustics_no_rope: {group: Position, label: No RoPE, cost: 1.00, gain: -5.25, rollout_gain: -31.12}

# The text's comparisons: a system's gain less a rival's, in points, and the rival's cost over the system's.
comparisons:
  - {system: otter, rival: arches_weather_mx4, quantity: gain_24h, margin: 4.3, factor: 6}
  - {system: otter_xl, rival: graphcast, quantity: gain_24h, margin: 0.3, factor: 130}
  - {system: otter_xl, rival: fuxi, quantity: gain, margin: 1.68, factor: 2.6}   # the text rounds 26 / 10 to 3
  - {system: otter_xl_ensemble, rival: gencast, quantity: gain, margin: 2.2, factor: 10}
