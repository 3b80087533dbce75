"""Makes the engine's tower of a loaded model."""

from torch import nn
from vllm.config import VllmConfig

from hpu_attn.engine.options import Options
from hpu_attn.engine.towers.tower import Tower
from hpu_attn.vllm_plugin.towers.families import family_of
from hpu_attn.vllm_plugin.towers.limits import ImageLimits
from hpu_attn.vllm_plugin.towers.program import VisionTower


def tower_of(module: nn.Module, config: VllmConfig, options: Options) -> Tower:
    """`module` has the tower's modules under the names that vLLM's class gives them."""
    model = config.model_config
    parts = family_of(model.architecture).parts(module, model.hf_config, options.arithmetic)
    limits = ImageLimits(config)
    return VisionTower(limits.layout, parts, limits.most_tokens, options)
