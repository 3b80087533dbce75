"""Adapters are loaded, replaced and unloaded through the OpenAI server's routes."""

import httpx
import openai
import pytest

from tests.adapters import save_adapter
from tests.models import assert_greedy, random_prompts
from tests.servers import serving


def test_adapters_come_and_go_while_the_server_runs(tiny_model, tmp_path):
    model, [prompt] = tiny_model(), random_prompts([20])
    first, second = (save_adapter(tmp_path / str(seed), model, seed) for seed in range(2))
    arguments = f"{model} --skip-tokenizer-init --dtype float32 --block-size 8 --enable-lora"
    arguments += f" --lora-modules sql={first.path}"
    flags = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with serving(*arguments.split(), flags=flags, command=None) as server:

        def post(route, **body):
            return httpx.post(f"{server.url}/{route}", json=body, timeout=120)

        def check(name, merged):
            options = {"max_tokens": 6, "temperature": 0, "prompt": prompt}
            extra = {"ignore_eos": True, "return_token_ids": True}
            result = server.client().completions.create(model=name, extra_body=extra, **options)
            assert_greedy(merged, [prompt], [result.choices[0].token_ids], 6)

        check("sql", first.merged)
        load = {"lora_name": "sql", "load_inplace": True}
        refused = post("v1/load_lora_adapter", **load, lora_path=str(tmp_path))
        assert refused.status_code == 400
        assert refused.json()["error"]["message"].startswith("The LoRA adapter 'sql' cannot be")
        check("sql", first.merged)
        assert post("v1/load_lora_adapter", **load, lora_path=second.path).is_success
        (tmp_path / "1").rename(tmp_path / "moved")  # No request reads the files again.
        check("sql", str(tmp_path / "moved" / "merged"))
        assert post("v1/unload_lora_adapter", lora_name="sql").is_success
        with pytest.raises(openai.NotFoundError):
            check("sql", model)
        [report] = post("collective_rpc", method="report").json()["results"]
        assert report["adapters_on_host"] == 0
        check(model, model)
