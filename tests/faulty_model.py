"""A tiny model with a tokenizer of bytes, and with one token after which its logits are NaN."""

import torch

from tests.models import save_tiny_model

POISON, EOS = 200, 255


def save_faulty_model(folder, can_end=True, **changes):
    """Token 0 is "!". Greedy decoding never gives POISON, whose logit is 0.

    Unless the model `can_end`, the same holds for EOS.
    """
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    save_tiny_model(folder, eos_token_id=EOS, **changes)
    weights = load_file(file := folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    weights["lm_head.weight"][POISON] = 0
    if not can_end:
        weights["lm_head.weight"][EOS] = 0
    save_file({name: x.clone() for name, x in weights.items()}, file, {"format": "pt"})

    words = [*sorted(pre_tokenizers.ByteLevel.alphabet())[:EOS], "<eos>"]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    return str(folder)
