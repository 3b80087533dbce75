"""Most of these scripts run vLLM, so their tests take the fixtures of the plugin's tests."""

from tests.vllm_plugin.conftest import _platform, engine, tiny_model  # noqa: F401
