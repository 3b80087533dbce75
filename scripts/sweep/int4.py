"""Holds an int4 checkpoint of each family against transformers with the dequantized weights.

python -m scripts.sweep.int4 [--model-impl transformers] [MODEL_TYPE ...]

The formats become one before any family's code sees them, so one of them stands for all.
"""

import sys

from scripts.sweep import trial
from scripts.sweep.table import print_sweep
from tests.four_bit import Int4, save_int4

# The tiny models' sizes that are the columns of some matrix, and so must be whole groups.
_WIDENED = """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
    shared_intermediate_size kv_lora_rank q_lora_rank hidden_size_per_layer_input"""


def sweep_family(family, home, **arguments):
    settings = family.settings()
    text = settings.get("text_config", settings)
    text.update({name: 32 for name in _WIDENED.split() if text.get(name)})
    twins = save_int4(family.save(home / "plain", settings), home, Int4("gptq_v2"))
    if family.is_multimodal:
        arguments["language_model_only"] = True
    return {"gptq": trial.hold(twins.stored, family.load(twins.dequantized), **arguments)}


if __name__ == "__main__":
    sys.exit(print_sweep(sweep_family, __doc__))
