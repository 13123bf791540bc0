"""The config and tensor shapes of a model in the upstream layout, for benchmarks and tests."""

from typing import Any

from otter.config.dataset import parse_grid_size
from otter.config.run import ModelSettings
from otter.weights.layout import PREFIX, STATICS, list_upstream_blocks


def build_upstream_config(model: ModelSettings, grid: str, ensemble: bool) -> dict[str, Any]:
    (columns, rows), levels = parse_grid_size(grid), len(model.depths) // 2
    network = {
        "num_blocks_per_stage": list(model.depths[:levels]),
        "num_bottom_blocks": model.depths[levels],
        "num_heads": model.heads,
        "window_size": model.window,
        "use_rope": model.rope,
        "dropout_rate": model.dropout,
        "drop_path_rate": model.drop_path,
    }
    sizes = {"data_grid_num_lat": rows, "data_grid_num_lon": columns}
    return {
        "model": sizes | {"time_embedding": {"num_scales": model.time_periods}, "backbone_network": network},
        "constants": {"validation": {"mc_dropout": ensemble}},
    }


def build_upstream_shapes(model: ModelSettings, channels: int) -> dict[str, tuple[int, ...]]:
    width, kernel, levels = model.width, (model.patch + 1, model.patch), range(len(model.depths) // 2)
    inputs = model.history * (channels + len(STATICS)) + 2 * model.time_periods
    blocks = [block for stage in list_upstream_blocks(model.depths) for block in stage]
    layer = {"ln1": (width,), "ln2": (width,), "efficient_mha_layer.proj": (width, width)}
    layer |= {"ffn.w1_w2_proj": (2 * model.hidden_width, width), "ffn.w3_proj": (width, model.hidden_width)}
    pairs = {f"{block}.{name}": shape for block in blocks for name, shape in layer.items()}
    pairs["tokeniser.conv"] = (width, inputs, *kernel)
    pairs["embedding.linear"] = (width, ((model.harmonics_degree or 0) + 1) ** 2)
    for level in levels:
        pairs |= {f"patch_{way}sampling_layers.{level}": (width, width, 2, 2) for way in ("down", "up")}
        pairs[f"fusion_conv_layers.{level}"] = (width, 2 * width, 1, 1)
    shapes = {
        **{f"{name}.weight": shape for name, shape in pairs.items()},
        **{f"{name}.bias": shape[:1] for name, shape in pairs.items()},
        **{f"{block}.efficient_mha_layer.U{x}.weight": (width, width) for block in blocks for x in "qkv"},
        "final_conv.weight": (width, channels, *kernel),
        "final_conv.bias": (channels,),
    }
    return {PREFIX + name: shape for name, shape in shapes.items()}
