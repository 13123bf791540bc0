"""The training loop that every stage and ablation uses."""
