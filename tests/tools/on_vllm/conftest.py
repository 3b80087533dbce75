"""The tools' tests that need vLLM. They take the fixtures of the plugin's tests."""

from tests.vllm_plugin.conftest import _platform, engine, tiny_model  # noqa: F401
