"""Tiny checkpoints with draft heads, and what transformers' layers make of those heads."""

import json
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from hpu_attn.vllm_plugin.versions import since
from tests.hybrids import save_hybrid
from tests.mixtures import save_mixture
from tests.models import VOCABULARY, reference_logprobs, reference_model, save_tiny_model

DRAFTS = 3
# With so few tokens to choose from, about half of the drafts are right by chance.
ALLOWED = [10, 122]
WIDTH = 64
MTP = ("DeepSeek V3", "GLM-4.5", "Qwen3.5", "Qwen3.5-MoE", "Qwen3-Next")
HEADS = (*MTP, "EAGLE", "EAGLE-3")
_TAPPED = (1, 2, 3)


def speculation(method, model=None, drafts=DRAFTS, **fields):
    """The engine's arguments for a fixed number of drafts."""
    config = {"method": method, "num_speculative_tokens": drafts} | fields
    config["num_speculative_tokens_per_batch_size"] = [(1, 1024, drafts)]
    return {"speculative_config": config | ({"model": model} if model else {})}


@dataclass
class Head:
    """A model's folder, the arguments that serve it with a head, and that head's oracle."""

    model: str
    arguments: dict
    first_states: object  # from transformers' hidden states of each layer
    layer: object  # from the ids, the states and the layer's keywords to logits and next states
    rotary: nn.Module

    @torch.inference_mode()
    def logits(self, tokens, count=DRAFTS):
        """Give those of each draft that follows the tokens, which are run anew for each."""
        tokens = list(tokens)
        body = reference_model(self.model).model
        hidden = body(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        states = self.first_states(hidden)
        found = []
        for _ in range(count):
            length = len(tokens) - 1
            keywords = {
                "attention_mask": torch.full((1, 1, length, length), -torch.inf).triu(1),
                "position_embeddings": self.rotary(states, torch.arange(1, length + 1)[None]),
            }
            logits, next_states = self.layer(torch.tensor([tokens[1:]]), states, keywords)
            found.append(logits[0, -1])
            tokens.append(best_allowed(found[-1]))
            states = torch.cat([states, next_states[:, -1:]], 1)
        return found

    def steps(self, prompt, count):
        """Give the first `count` tokens, and each step's logits and accepted drafts."""
        tokens = list(prompt)
        for _ in range(count + DRAFTS):
            tokens.append(best_allowed(reference_logprobs(self.model, tokens)[-1]))
        steps = []
        known = len(prompt) + 1
        while known < len(prompt) + count:
            logits = self.logits(tokens[:known])
            agree = [best_allowed(row) == tokens[known + i] for i, row in enumerate(logits)]
            steps.append((logits, [*agree, False].index(False)))
            known += steps[-1][1] + 1
        return tokens[len(prompt) : len(prompt) + count], steps


def best_allowed(logits):
    return max(ALLOWED, key=lambda token: float(logits[token]))


def draft_metrics(engine):
    """vLLM's: the steps with drafts, the drafts, and those accepted in all and at each position."""
    prefix = "vllm:spec_decode_num_"
    found = Counter()
    for metric in engine.llm.get_metrics():
        name = metric.name.removeprefix(prefix)
        if name == "accepted_tokens_per_pos":
            found.update(dict(enumerate(metric.values)))
        elif name in ("drafts", "draft_tokens", "accepted_tokens"):
            found[name] = metric.value
    return found


def metrics_of(accepted_by_step):
    steps = len(accepted_by_step)
    expected = Counter(drafts=steps, draft_tokens=DRAFTS * steps)
    for accepted in accepted_by_step:
        expected.update([*range(accepted), *["accepted_tokens"] * accepted])
    return expected


def save_head(folder, name, **changes):
    if name in MTP:
        return _save_mtp(Path(folder), name, **changes)
    model = save_tiny_model(Path(folder, "model"), **{"num_hidden_layers": 4} | changes)
    return (_save_eagle if name == "EAGLE" else _save_eagle3)(Path(folder, "head"), model)


def _save_mtp(folder, family, **changes):
    """The head's layer is the last of a model that has one layer more."""
    from transformers.modeling_layers import MtpLayer

    if family.startswith("Qwen3.5") and not since("0.30"):
        pytest.skip("This vLLM knows the head of Qwen3.5 only in a checkpoint with a vision tower.")
    is_qwen = family.startswith("Qwen")
    depth = {"num_hidden_layers": 3}
    if is_qwen:
        depth["layer_types"] = ["linear_attention", "full_attention", "full_attention"]
    longer = (save_hybrid if is_qwen else save_mixture)(
        folder / "longer", family, **depth | changes
    )
    whole = reference_model(longer)
    block = whole.model.layers[2]
    head = MtpLayer(whole.config, type(block), type(block.input_layernorm), 2)
    for weight in head.parameters():
        weight.data += torch.randn_like(weight) / 4
    head.mtp_block = block

    names = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj"}
    names["post_norm"] = "shared_head.norm"
    prefix = "model.layers.2."
    tensors = load_file(Path(longer, "model.safetensors"))
    if is_qwen:
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        names |= {"eh_proj": "fc", "post_norm": "norm"}
        tensors = {name.replace(prefix, "mtp.layers.0."): x for name, x in tensors.items()}
        prefix = "mtp."
    else:
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    for ours, theirs in names.items():
        tensors[f"{prefix}{theirs}.weight"] = getattr(head, ours).weight.data
    fields = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    if is_qwen:
        fields["layer_types"] = depth["layer_types"][:2]
    model = save_as(longer, folder / "model", tensors, fields)

    def layer(ids, states, keywords):
        embedded = whole.model.embed_tokens(ids)
        states = head(embedded, states, position_ids=None, past_key_values=None, **keywords)
        return whole.lm_head(states), states

    return Head(model, speculation("mtp"), lambda hidden: hidden[-1], layer, whole.model.rotary_emb)


def _save_eagle(folder, model):
    """As published, it has a copy of the model's embedding, no first norm and no LM head."""
    source, small = _one_layer(folder, initializer_range=0.1)  # No norm holds its states down.
    target = reference_model(model)
    block = small.model.layers[0]
    block.input_layernorm = nn.Identity()
    join = _linear(2 * WIDTH, WIDTH)
    tensors = {f"layers.0.{name}": x for name, x in block.state_dict().items()}
    tensors |= {"fc.weight": join.weight, "embed_tokens.weight": target.model.embed_tokens.weight}
    head = save_as(source, folder / "eagle", tensors, {"max_position_embeddings": 32})

    def layer(ids, states, keywords):
        states = block(join(torch.cat([target.model.embed_tokens(ids), states], -1)), **keywords)
        return target.lm_head(states), states

    arguments = speculation("eagle", head)
    return Head(model, arguments, lambda hidden: hidden[-1], layer, small.model.rotary_emb)


def _save_eagle3(folder, model):
    """As published, it has no embedding, and its LM head knows every other token."""
    source, small = _one_layer(folder)
    target = reference_model(model)
    block = small.model.layers[0]
    attention = block.self_attn
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(attention, name, _linear(2 * WIDTH, getattr(attention, name).out_features))
    block.hidden_norm = type(block.input_layernorm)(WIDTH, small.config.rms_norm_eps)
    block.hidden_norm.weight.data += torch.randn(WIDTH) / 4
    join = _linear(len(_TAPPED) * WIDTH, WIDTH)
    lm_head = _linear(WIDTH, VOCABULARY // 2)
    tensors = {f"midlayer.{name}": x for name, x in block.state_dict().items()}
    tensors |= {"fc.weight": join.weight, "lm_head.weight": lm_head.weight}
    tensors |= {"norm.weight": small.model.norm.weight, "d2t": torch.arange(VOCABULARY // 2)}
    tensors["t2d"] = torch.arange(VOCABULARY) % 2 == 0
    fields = {"draft_vocab_size": VOCABULARY // 2, "eagle_aux_hidden_state_layer_ids": _TAPPED}
    head = save_as(source, folder / "eagle3", tensors, fields)

    def first_states(hidden):
        return join(torch.cat([hidden[i] for i in _TAPPED], -1))

    def layer(ids, states, keywords):
        embedded = block.input_layernorm(target.model.embed_tokens(ids))
        joined = torch.cat([embedded, block.hidden_norm(states)], -1)
        states = states + attention(joined, **keywords)[0]
        states = states + block.mlp(block.post_attention_layernorm(states))
        logits = torch.full((*ids.shape, VOCABULARY), -torch.inf)
        logits[..., ::2] = lm_head(small.model.norm(states))
        return logits, states

    return Head(model, speculation("eagle3", head), first_states, layer, small.model.rotary_emb)


def _one_layer(folder, **changes):
    source = save_tiny_model(folder / "one", seed=1, uneven=True, num_hidden_layers=1, **changes)
    return source, reference_model(source)


def _linear(inputs, outputs):
    linear = nn.Linear(inputs, outputs, bias=False)
    linear.weight.data.normal_(std=inputs**-0.5)
    return linear


def save_as(source, folder, tensors, fields):
    shutil.copytree(source, folder)
    tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return str(folder)


def narrow_greedy(engine, prompts, count):
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = {"temperature": 0, "ignore_eos": True, "allowed_token_ids": ALLOWED}
    return [result.token_ids for result in engine.generate(inputs, max_tokens=count, **sampling)]


def check_acceptance(engine, head, prompt, count=30):
    """Each step accepts just the drafts that the oracle's head has right. It gives those steps."""
    tokens, steps = head.steps(prompt, count)
    before = draft_metrics(engine)
    assert narrow_greedy(engine, [prompt], count) == [tokens]
    accepted = [accepted for _, accepted in steps]
    assert draft_metrics(engine) - before == metrics_of(accepted)
    assert len(set(accepted)) > 1
    return steps
