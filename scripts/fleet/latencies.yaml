# What vllm-gaudi took on Gaudi 2 cards in lazy mode, for rows of `deployments.yaml`. The facts are
# from the recipes' pages in https://github.com/thediymaker/gaudi-cookbook. Most are single runs.
#
# `step_ms` is by batch, and is 1,000 over the tokens a second of one stream. Of a range it takes the
# middle. `context` is the prompt with half of the output, and a "short" prompt is taken as 128.
# `first_token_s` is by the prompt's length, with nothing cached and no other request.
# The profile's constants are fitted only to the deployments that say `fitted`.
- name: Qwen3-30B-A3B-Instruct-2507
  fitted: true
  context: 1150
  step_ms: {1: 12.2, 2: 15.2, 4: 20.0, 8: 26.3}
- name: Devstral-2-123B-Instruct-2512
  fitted: true
  context: 256
  step_ms: {1: 45.2, 4: 46.7}
  first_token_s: {32768: 14.7, 120000: 147}
- name: Llama-4-Scout-17B-16E-Instruct
  fitted: true
  context: 8392
  step_ms: {1: 17.8, 4: 16.9, 8: 19.9, 16: 23.9}
  first_token_s: {8192: 0.61, 32768: 4.38}
- name: Qwen3-235B-A22B-Instruct-2507-FP8
  fitted: true
  context: 256
  step_ms: {1: 44.6, 2: 46.1, 4: 59.5, 8: 76}
  first_token_s: {8192: 2.56}
- name: Gemma-4-31B-it
  context: 256
  step_ms: {1: 23.3, 4: 26.7, 16: 30.4}
- name: Laguna-S-2.1
  context: 1152
  step_ms: {1: 18.8, 2: 17.8, 4: 22.4, 8: 27.2, 16: 43.1}
  first_token_s: {1024: 0.15, 8192: 1.56, 32768: 7.79, 128000: 117}
- name: MiniMax-M2.7
  context: 256
  step_ms: {1: 41.4, 4: 43.8}
- name: Qwen3-VL-32B-Instruct-FP8
  context: 256
  step_ms: {1: 31.3, 4: 35.3, 8: 36.5}
  first_token_s: {128: 0.04, 120000: 194}
# These hybrids ran under torch.compile. Their first token is the time to a needle's short answer.
- name: Qwen3.5-27B-FP8
  context: 256
  step_ms: {1: 21.2, 32: 55.6}
  first_token_s: {65000: 32.5, 131000: 72.5, 244000: 212}
- name: Qwen3.8-27B
  context: 256
  step_ms: {1: 27.5, 4: 34.1}
  first_token_s: {65000: 33, 131000: 83, 244000: 230}
- name: Qwen3.6-35B-A3B-FP8 # measured without prefix caching
  context: 256
  step_ms: {1: 13.4, 2: 20.2, 4: 23.5, 8: 37.7}
- name: Qwen3.5-122B-A10B-FP8
  context: 256
  step_ms: {1: 22.8, 16: 50.8}
  first_token_s: {65000: 20.5, 131000: 28.5, 244000: 69}
