"""Tiny models that embed or score their input, and what transformers makes of them."""

from functools import cache

import torch

from tests.models import TINY, VOCABULARY

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAD = 1
POISON = 2  # With `poisoned` its embedding is NaN. No random prompt has it.
POSITIONS = 64

_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
}
_ROBERTA = _ENCODER | {"max_position_embeddings": POSITIONS + PAD + 1, "type_vocab_size": 1}
_DECODER = TINY["llama"] | {"head_dim": 16}
_SIZES = {"bert": _ENCODER, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
_WORDS = ["[UNK]", "[PAD]", "poison", "[CLS]", "[SEP]", "no", "yes"]


def save_pooling_model(folder, architecture, poisoned=False, **changes):
    """Its tokenizer reads words such as "w17", which is token 17, and marks a pair as BERT's."""
    import transformers

    model_class = getattr(transformers, architecture)
    settings = _SIZES.get(model_class.config_class.model_type, _DECODER)
    settings = settings | {"vocab_size": VOCABULARY, "initializer_range": 0.2, "pad_token_id": PAD}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings | changes))
    for weight in model.parameters():
        if weight.dim() == 1:  # A norm or a bias that is left out would not show otherwise.
            weight.data += torch.randn_like(weight) / 4
    if poisoned:
        model.get_input_embeddings().weight.data[POISON] = torch.nan
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = _WORDS + [f"w{id}" for id in range(len(_WORDS), VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(word, words.index(word)) for word in ("[CLS]", "[SEP]")],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="[UNK]",
        pad_token="[PAD]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


@cache
def reference_model(model):
    import transformers

    [architecture] = transformers.AutoConfig.from_pretrained(model).architectures
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return getattr(transformers, architecture).from_pretrained(model, **options).eval()


@torch.inference_mode()
def reference_embedding(model, tokens, method):
    """It is not normalised."""
    states = reference_model(model).base_model(torch.tensor([tokens])).last_hidden_state[0]
    return {"CLS": states[0], "LAST": states[-1], "MEAN": states.mean(0)}[method]


@torch.inference_mode()
def reference_logits(model, tokens, types=None):
    extras = {"token_type_ids": torch.tensor([types])} if types else {}
    return reference_model(model)(torch.tensor([tokens]), **extras).logits[0]


def pooled(engine, prompts, task="embed", **params):
    from vllm import PoolingParams

    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = engine.llm.encode(inputs, PoolingParams(**params), pooling_task=task, use_tqdm=False)
    return torch.stack([output.outputs.data for output in outputs])


def assert_close(ours, expected):
    torch.testing.assert_close(torch.as_tensor(ours), expected, atol=2e-4, rtol=0)


def check_embeddings(engine, model, prompts, method):
    expected = torch.stack([reference_embedding(model, prompt, method) for prompt in prompts])
    assert_close(pooled(engine, prompts, use_activation=False), expected)


@torch.inference_mode()
def reference_image_embedding(model, prompt):
    """`prompt` is one for vLLM, with any pictures. The embedding is normalised."""
    from transformers import AutoProcessor

    pictures = prompt.get("multi_modal_data", {}).get("image")
    processor = AutoProcessor.from_pretrained(model)
    inputs = processor(text=[prompt["prompt"]], images=pictures, return_tensors="pt")
    body = reference_model(model).base_model
    body.rope_deltas = None  # It keeps the last prompt's.
    return torch.nn.functional.normalize(body(**inputs).last_hidden_state[0, -1], dim=0)


def check_image_embeddings(engine, model, prompts):
    outputs = engine.llm.embed(prompts, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(output.outputs.embedding, reference_image_embedding(model, prompt))


def check_logits(engine, model, prompts):
    expected = torch.stack([reference_logits(model, prompt) for prompt in prompts])
    assert_close(pooled(engine, prompts, "classify", use_activation=False), expected)


def check_pairs(engine, model, activation=torch.sigmoid):
    """A tiny cross-encoder scores two pairs, whose tokens and their types are worked by hand."""
    logits = [
        reference_logits(model, [3, 8, 9, 4, 10, 4], [0, 0, 0, 0, 1, 1]),
        reference_logits(model, [3, 8, 9, 4, 11, 12, 13, 4], [0, 0, 0, 0, 1, 1, 1, 1]),
    ]
    outputs = engine.llm.score("w8 w9", ["w10", "w11 w12 w13"], use_tqdm=False)
    assert_close([output.outputs.score for output in outputs], activation(torch.cat(logits)))


def check_isolation(engine, model, prompts, method):
    """Each of the prompts in turn holds a NaN, which reaches its own result and no other."""
    expected = torch.stack([reference_embedding(model, prompt, method) for prompt in prompts])
    for bad, prompt in enumerate(prompts):
        with_poison = [*prompts[:bad], [*prompt[:-1], POISON], *prompts[bad + 1 :]]
        results = pooled(engine, with_poison, use_activation=False)
        is_sound = torch.arange(len(prompts)) != bad
        assert results[bad].isnan().all()
        assert_close(results[is_sound], expected[is_sound])
