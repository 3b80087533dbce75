import os
from unittest.mock import patch

from tests.models import GPT2, save_tiny_model
from tests.promises import manual_program


def test_a_program_that_follows_the_manual_generates(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.save_pretrained(tmp_path)
    with patch.dict(os.environ):  # The command sets vLLM's variables.
        manual_program.generate(save_tiny_model(tmp_path, "gpt2", vocab_size=len(tokenizer)))
