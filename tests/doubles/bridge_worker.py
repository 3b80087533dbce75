"""A vLLM worker whose graphs go through the bridge in the checkout that BRIDGE_CHECKOUT names."""

import os

from hpu_attn.vllm_plugin.worker import Worker
from tests.doubles import bridge
from tests.doubles.partitions import judge


class BridgeWorker(Worker):
    def init_device(self):
        self._verdicts = []
        bridge.install(os.environ["BRIDGE_CHECKOUT"], lambda x: self._verdicts.append(judge(x)))
        super().init_device()

    def verdicts(self):
        return self._verdicts
