#!/usr/bin/env bash
# Runs scripts/test_vllm.sh on the versions in the image: the torch of Gaudi software 1.24.1, and
# the default vLLM.
# GAUDI_VERSIONS_VENV names the folder of the environment.
set -euo pipefail
TORCH=2.11.0 VENV=${GAUDI_VERSIONS_VENV:-} exec "$(dirname "$0")/test_vllm.sh" 0.30.0 "$@"
