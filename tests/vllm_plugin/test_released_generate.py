import os
from unittest.mock import patch

from tests.models import GPT2, save_tiny_model
from tests.released import first


def test_a_program_for_a_release_still_generates(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.save_pretrained(tmp_path)
    with patch.dict(os.environ):  # The command sets vLLM's variables.
        first.generate(save_tiny_model(tmp_path, "gpt2", vocab_size=len(tokenizer)))
