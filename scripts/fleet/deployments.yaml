# What a production fleet of Gaudi 2 cards serves on stock vllm-gaudi. The facts are from the
# recipes of https://github.com/thediymaker/gaudi-cookbook up to 00506de. Flags of the front end
# (parsers, templates, tokenizers), time-outs and the variables of its own patches are left out.

# `sizes` are fields of the text model's configuration, on top of transformers' defaults for that
# type. They were written from knowledge of each model, and a test holds them against `billions`,
# the published count of parameters. `tiny` gives the tiny model features that the sweep's lacks.
# `tower` has fields of the vision tower's configuration, and `pixels` those of the processor. They
# too were written from knowledge of each model.
models:
  Qwen3-30B-A3B:
    type: qwen3_moe
    billions: 30.5
    sizes: &qwen3_moe
      {num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 32, num_key_value_heads: 4,
       head_dim: 128, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768,
       norm_topk_prob: true, vocab_size: 151936, max_position_embeddings: 262144}
    tiny: {head_dim: 16, norm_topk_prob: true}
  Qwen3-235B-A22B:
    type: qwen3_moe
    billions: 235
    sizes:
      {<<: *qwen3_moe, num_hidden_layers: 94, hidden_size: 4096, num_attention_heads: 64,
       moe_intermediate_size: 1536}
    tiny: {head_dim: 16, norm_topk_prob: true, moe_intermediate_size: 32}
  Devstral-2-123B:
    type: ministral3
    billions: 123
    sizes:
      {num_hidden_layers: 88, hidden_size: 12288, intermediate_size: 28672,
       num_attention_heads: 96, num_key_value_heads: 8}
  MiniMax-M2:
    type: minimax_m2
    billions: 229
    sizes:
      {num_hidden_layers: 62, hidden_size: 3072, intermediate_size: 1536, num_local_experts: 256,
       partial_rotary_factor: 0.5, max_position_embeddings: 204800}
    tiny: {partial_rotary_factor: 0.5}
  Laguna-S:
    type: laguna
    billions: 118
    sizes:
      {num_hidden_layers: 48, hidden_size: 3072, intermediate_size: 12288, num_experts: 256,
       num_experts_per_tok: 10, moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024,
       sliding_window: 512, max_position_embeddings: 1048576}
    # These lists are repeated over the layers.
    periodic:
      layer_types: [full_attention, sliding_attention, sliding_attention, sliding_attention]
      num_attention_heads_per_layer: [48, 72, 72, 72]
    tiny: {num_attention_heads_per_layer: [6, 4], moe_routed_scaling_factor: 2.5}
  Llama-4-Scout:
    type: llama4
    billions: 109
    sizes: {num_hidden_layers: 48, hidden_size: 5120, num_local_experts: 16}
    tiny: {num_hidden_layers: 4}
    tower:
      {num_hidden_layers: 34, hidden_size: 1408, intermediate_size: 5632, image_size: 336,
       vision_output_dim: 4096}
    pixels: {patch_size: 14, size: {height: 336, width: 336}, max_patches: 16}
  Gemma-4-31B:
    type: gemma4
    billions: 31
    sizes:
      {num_hidden_layers: 60, hidden_size: 5376, intermediate_size: 21504, num_attention_heads: 32,
       num_key_value_heads: 16, num_global_key_value_heads: 4, attention_k_eq_v: true,
       hidden_size_per_layer_input: 0, sliding_window: 1024, max_position_embeddings: 262144,
       use_bidirectional_attention: vision}
    tiny:
      {hidden_size_per_layer_input: 0, num_kv_shared_layers: 0, enable_moe_block: false,
       num_key_value_heads: 4, num_global_key_value_heads: 1, global_head_dim: 32,
       use_bidirectional_attention: vision}
    tower:
      {num_hidden_layers: 27, hidden_size: 1152, intermediate_size: 4304, num_attention_heads: 16,
       num_key_value_heads: 16, head_dim: 72, standardize: true, default_output_length: 280}
    pixels: {patch_size: 16, pooling_kernel_size: 3, max_soft_tokens: 280, image_seq_length: 280}
  Gemma-4-E2B:
    type: gemma4
    billions: 4.6  # Its towers for images and audio bring it to 5.1.
    sizes:
      {num_hidden_layers: 35, hidden_size: 1536, intermediate_size: 6144, num_attention_heads: 8,
       num_key_value_heads: 1, num_kv_shared_layers: 20, use_double_wide_mlp: true}
    periodic:
      layer_types:
        [sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention]
    tiny:
      {use_double_wide_mlp: true, enable_moe_block: false, attention_k_eq_v: false,
       num_key_value_heads: 1, num_global_key_value_heads: null, global_head_dim: 32}
  gpt-oss-120b:
    type: gpt_oss
    billions: 117
    sizes: {num_hidden_layers: 36, hidden_size: 2880, num_local_experts: 128}
  GLM-4.5V:
    type: glm4v_moe
    billions: 106
    sizes: {num_hidden_layers: 46, hidden_size: 4096, head_dim: 128, n_routed_experts: 128}
    tower: {depth: 24, hidden_size: 1536, intermediate_size: 10944, out_hidden_size: 4096}
    pixels: {patch_size: 14, size: {shortest_edge: 12544, longest_edge: 9633792}}
  Qwen3-VL-32B:
    type: qwen3_vl
    billions: 32.8  # as for Qwen3-32B, whose sizes its text model has
    sizes: &qwen3
      {num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 25600, num_attention_heads: 64,
       num_key_value_heads: 8, head_dim: 128, vocab_size: 151936, max_position_embeddings: 262144}
    tower: {out_hidden_size: 5120}
    pixels: &qwen_pixels {patch_size: 16, size: {shortest_edge: 65536, longest_edge: 16777216}}
  Qwen3-VL-8B:
    type: qwen3_vl
    billions: 8
    sizes: &qwen3_8b
      {<<: *qwen3, num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 12288,
       num_attention_heads: 32}
    tower: {out_hidden_size: 4096}
    pixels: *qwen_pixels
  Qwen3-8B:
    type: qwen3
    billions: 8
    sizes: {<<: *qwen3_8b, max_position_embeddings: 40960}
  Qwen3-4B:
    type: qwen3
    billions: 4
    sizes:
      {<<: *qwen3_8b, hidden_size: 2560, intermediate_size: 9728, tie_word_embeddings: true,
       max_position_embeddings: 40960}
  Qwen3.5-27B:
    type: qwen3_5
    billions: 27
    sizes:
      {num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 17408, num_attention_heads: 24,
       num_key_value_heads: 4, linear_num_value_heads: 48, max_position_embeddings: 262144}
    tower: {out_hidden_size: 5120, deepstack_visual_indexes: []}
    pixels: *qwen_pixels
  Qwen3.5-35B-A3B:
    type: qwen3_5_moe
    billions: 35
    sizes:
      {num_hidden_layers: 40, hidden_size: 2048, num_experts: 256, max_position_embeddings: 262144}
    tiny: &whole_blocks {moe_intermediate_size: 32, shared_expert_intermediate_size: 32}
    tower: {out_hidden_size: 2048, deepstack_visual_indexes: []}
    pixels: *qwen_pixels
  Qwen3.5-122B-A10B:
    type: qwen3_5_moe
    billions: 122
    sizes: &qwen3_5_large
      {num_hidden_layers: 48, hidden_size: 3072, num_attention_heads: 32, num_experts: 256,
       moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024,
       linear_num_value_heads: 64, max_position_embeddings: 262144}
    tiny: *whole_blocks
  Qwen3.5-397B-A17B:
    type: qwen3_5_moe
    billions: 397
    sizes:
      {<<: *qwen3_5_large, num_hidden_layers: 60, hidden_size: 4096, num_experts: 512,
       num_experts_per_tok: 10}
    tiny: *whole_blocks
  Qwen3-Next-80B-A3B:
    type: qwen3_next
    billions: 80
    sizes:
      {num_hidden_layers: 48, hidden_size: 2048, num_experts: 512, max_position_embeddings: 262144}
    tiny: *whole_blocks

# A row takes `images` if its flags allow any. `buckets` stands for the variables
# VLLM_<name>_BUCKET_MIN, _STEP and _MAX. `cache_tokens` is what vllm-gaudi's log gave on the cards.
deployments:
  - &qwen3_30b
    name: Qwen3-30B-A3B-Instruct-2507
    model: Qwen3-30B-A3B
    weights: bfloat16
    cards: 1
    mode: lazy
    flags: >-
      --max-model-len 131072 --max-num-seqs 8 --max-num-batched-tokens 2048
      --gpu-memory-utilization 0.9 --block-size 128 --async-scheduling
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.4, VLLM_GRAPH_PROMPT_RATIO: 0.5,
       VLLM_EXPONENTIAL_BUCKETING: true}
    buckets:
      {PROMPT_BS: [1, 1, 8], PROMPT_SEQ: [128, 4096, 131072],
       DECODE_BS: [1, 1, 8], DECODE_BLOCK: [128, 1024, 32768]}
    cache_tokens: 221312
  - {<<: *qwen3_30b, name: Qwen3-30B-A3B-Thinking-2507}
  - <<: *qwen3_30b
    name: Qwen3-Coder-30B-A3B-Instruct
    flags: >-
      --max-model-len 131072 --max-num-seqs 8 --max-num-batched-tokens 2048
      --gpu-memory-utilization 0.9 --block-size 128 --async-scheduling
      --max-cudagraph-capture-size 2048
    cache_tokens: null

  - &qwen3_235b
    name: Qwen3-235B-A22B-Instruct-2507-FP8
    model: Qwen3-235B-A22B
    weights: FP8 by block
    cards: 4
    mode: lazy
    flags: >-
      --max-model-len 131072 --max-num-seqs 8 --max-num-batched-tokens 16384
      --gpu-memory-utilization 0.45 --block-size 128 --max-cudagraph-capture-size 2048
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.2, VLLM_GRAPH_PROMPT_RATIO: 0.15,
       VLLM_EXPONENTIAL_BUCKETING: true, VLLM_HPU_FORCE_CHANNEL_FP8: 1, RUNTIME_SCALE_PATCHING: 1}
    buckets:
      {PROMPT_BS: [1, 1, 4], PROMPT_SEQ: [128, 2048, 131072],
       DECODE_BS: [1, 1, 8], DECODE_BLOCK: [128, 1024, 8192]}
  - <<: *qwen3_235b
    name: Qwen3-235B-A22B-Thinking-2507-FP8
    flags: >-
      --max-model-len 131072 --max-num-seqs 8 --max-num-batched-tokens 32768
      --gpu-memory-utilization 0.45 --block-size 128 --max-cudagraph-capture-size 2048
    buckets:
      {PROMPT_BS: [1, 1, 4], PROMPT_SEQ: [128, 4096, 131072],
       DECODE_BS: [1, 1, 8], DECODE_BLOCK: [128, 1024, 8192]}

  - name: Devstral-2-123B-Instruct-2512
    model: Devstral-2-123B
    weights: FP8 by tensor
    cards: 4
    mode: lazy
    flags: >-
      --max-model-len 131072 --max-num-seqs 4 --max-num-batched-tokens 4096
      --gpu-memory-utilization 0.92 --block-size 128
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.4, VLLM_GRAPH_PROMPT_RATIO: 0.3,
       VLLM_EXPONENTIAL_BUCKETING: false}
    buckets:
      {PROMPT_BS: [1, 1, 4], PROMPT_SEQ: [128, 2048, 4096], PROMPT_CTX: [0, 32, 992],
       DECODE_BS: [1, 1, 4], DECODE_BLOCK: [128, 1024, 4096]}
    cache_tokens: 425216

  - name: Laguna-S-2.1
    model: Laguna-S
    weights: bfloat16
    cards: 4
    mode: lazy
    flags: >-
      --max-model-len 131072 --max-num-seqs 16 --max-num-batched-tokens 2048
      --gpu-memory-utilization 0.9 --block-size 128 --no-async-scheduling
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.2, VLLM_EXPONENTIAL_BUCKETING: false}
    buckets:
      {PROMPT_BS: [1, 1, 4], PROMPT_SEQ: [128, 1024, 2048], PROMPT_CTX: [0, 16, 1008],
       DECODE_BS: [1, 4, 16], DECODE_BLOCK: [128, 1024, 5120]}

  - name: MiniMax-M2.7
    model: MiniMax-M2
    weights: FP8 by block
    cards: 4
    mode: lazy
    flags: >-
      --max-model-len 131072 --max-num-seqs 4 --max-num-batched-tokens 1024
      --gpu-memory-utilization 0.94 --block-size 128
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.2, VLLM_GRAPH_PROMPT_RATIO: 0.3,
       VLLM_EXPONENTIAL_BUCKETING: true}

  - name: gpt-oss-120b
    model: gpt-oss-120b
    weights: MXFP4
    cards: 4
    mode: lazy
    flags: >-
      --max-model-len 131072 --max-num-seqs 16 --max-num-batched-tokens 2048
      --gpu-memory-utilization 0.9 --block-size 128 --enable-expert-parallel
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_EXPONENTIAL_BUCKETING: true, HPU_MXFP4_NATIVE: 1,
       HPU_FUSED_MOE: 1}
    buckets: {PROMPT_BS: [1, 1, 16], DECODE_BS: [1, 1, 16]}

  - name: Gemma-4-E2B-it
    model: Gemma-4-E2B
    weights: bfloat16
    cards: 1
    mode: lazy
    flags: >-
      --max-model-len 131072 --max-num-seqs 64 --max-num-batched-tokens 8192
      --gpu-memory-utilization 0.9 --no-enable-prefix-caching --kv-sharing-fast-prefill
      --limit-mm-per-prompt '{"image": 0, "audio": 0, "video": 0}'

  - name: Gemma-4-31B-it
    model: Gemma-4-31B
    weights: bfloat16
    cards: 4
    mode: lazy
    images: true
    flags: >-
      --max-model-len 131072 --max-num-seqs 16 --max-num-batched-tokens 8192
      --gpu-memory-utilization 0.78 --block-size 128
      --limit-mm-per-prompt '{"image": 64, "video": 0}'
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.3, VLLM_GRAPH_PROMPT_RATIO: 0.15,
       VLLM_EXPONENTIAL_BUCKETING: true}
    buckets:
      {PROMPT_BS: [1, 1, 8], PROMPT_SEQ: [128, 4096, 131072],
       DECODE_BS: [1, 1, 16], DECODE_BLOCK: [128, 1024, 4096]}

  - name: Llama-4-Scout-17B-16E-Instruct
    model: Llama-4-Scout
    weights: bfloat16
    cards: 4
    mode: lazy
    images: true
    flags: >-
      --max-model-len 131072 --max-num-seqs 16 --max-num-batched-tokens 2048
      --gpu-memory-utilization 0.9 --max-cudagraph-capture-size 2048
      --limit-mm-per-prompt '{"image": 4, "video": 0}'
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.4, VLLM_GRAPH_PROMPT_RATIO: 0.5,
       VLLM_EXPONENTIAL_BUCKETING: true, VLLM_ALLOW_LONG_MAX_MODEL_LEN: 1,
       PT_HPUGRAPH_DISABLE_TENSOR_CACHE: 1}
    cache_tokens: 430592

  - name: Qwen3-VL-32B-Instruct-FP8
    model: Qwen3-VL-32B
    weights: FP8 by block
    cards: 2
    mode: lazy
    images: true
    flags: >-
      --max-model-len 131072 --max-num-seqs 8 --max-num-batched-tokens 1024
      --gpu-memory-utilization 0.55 --max-cudagraph-capture-size 128 --no-enable-prefix-caching
      --limit-mm-per-prompt '{"image": 16, "video": 2}'
    variables:
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.4, VLLM_GRAPH_PROMPT_RATIO: 0.5,
       PT_HPUGRAPH_DISABLE_TENSOR_CACHE: false}

  - name: GLM-4.5V-FP8
    model: GLM-4.5V
    weights: FP8 by channel
    cards: 2
    mode: lazy
    images: true
    flags: >-
      --max-model-len 65536 --max-num-seqs 8 --max-num-batched-tokens 4096
      --gpu-memory-utilization 0.9 --no-enable-prefix-caching
      --limit-mm-per-prompt '{"image": 4, "video": 0}'
    variables: {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.3}

  - &embedding
    name: Qwen3-Embedding-8B
    model: Qwen3-8B
    weights: bfloat16
    cards: 1
    mode: lazy
    flags: >-
      --runner pooling --convert embed --max-model-len 32768 --max-num-seqs 64
      --max-num-batched-tokens 32768 --gpu-memory-utilization 0.8 --no-enable-prefix-caching
      --no-enable-chunked-prefill --hf-overrides '{"is_matryoshka": true}'
    variables: {VLLM_SKIP_WARMUP: true, VLLM_EXPONENTIAL_BUCKETING: true}
    buckets: {PROMPT_BS: [1, 1, 64], PROMPT_SEQ: [128, 1024, 32768]}
  - {<<: *embedding, name: Qwen3-Embedding-4B, model: Qwen3-4B}
  - name: Qwen3-VL-Embedding-8B
    model: Qwen3-VL-8B
    weights: bfloat16
    cards: 1
    mode: lazy
    images: true
    flags: >-
      --runner pooling --max-model-len 32768 --max-num-seqs 8 --gpu-memory-utilization 0.8
      --no-enable-prefix-caching --no-enable-chunked-prefill
      --hf-overrides '{"is_matryoshka": true}' --limit-mm-per-prompt '{"image": 32, "video": 0}'
    variables: {VLLM_SKIP_WARMUP: true, PT_HPUGRAPH_DISABLE_TENSOR_CACHE: false}

  - &qwen3_5_27b
    name: Qwen3.5-27B-FP8
    model: Qwen3.5-27B
    weights: FP8 by block
    cards: 1
    mode: compile
    images: true
    flags: >-
      --max-model-len 262144 --max-num-seqs 32 --max-num-batched-tokens 1792
      --gpu-memory-utilization 0.85 --block-size 128 --enable-prefix-caching
      --limit-mm-per-prompt '{"image": 16, "video": 0}'
    variables: &hybrid_variables
      {VLLM_SKIP_WARMUP: true, VLLM_GRAPH_RESERVED_MEM: 0.3, VLLM_EXPONENTIAL_BUCKETING: true,
       VLLM_COMPACT_GDN: 1, VLLM_USE_NAIVE_MAMBA_CACHE_SHARING: 1,
       PT_HPUGRAPH_DISABLE_TENSOR_CACHE: false}
    buckets: &hybrid_buckets
      {PROMPT_BS: [1, 1, 8], PROMPT_SEQ: [128, 4096, 262144],
       DECODE_BS: [1, 1, 32], DECODE_BLOCK: [128, 1024, 16384]}
  - {<<: *qwen3_5_27b, name: Qwen3.6-27B-FP8}
  - {<<: *qwen3_5_27b, name: Qwen3.8-27B-FP8}
  - <<: *qwen3_5_27b
    name: Qwen3.8-27B
    weights: bfloat16
    flags: >-
      --max-model-len 262144 --max-num-seqs 4 --max-num-batched-tokens 1024
      --gpu-memory-utilization 0.6 --block-size 128 --enable-prefix-caching
      --limit-mm-per-prompt '{"image": 16, "video": 0}'
    buckets: {<<: *hybrid_buckets, PROMPT_BS: [1, 1, 4], DECODE_BS: [1, 1, 4]}
  - <<: *qwen3_5_27b
    name: Qwen3.6-35B-A3B-FP8
    model: Qwen3.5-35B-A3B
    flags: >-
      --max-model-len 262144 --max-num-seqs 8 --max-num-batched-tokens 1280
      --gpu-memory-utilization 0.75 --block-size 128 --enable-prefix-caching
      --limit-mm-per-prompt '{"image": 16, "video": 0}'
    buckets: {<<: *hybrid_buckets, DECODE_BS: [1, 1, 8]}

  - &agent_world
    name: Qwen-AgentWorld-35B-A3B
    model: Qwen3.5-35B-A3B
    weights: bfloat16
    cards: 2
    mode: compile
    flags: >-
      --max-model-len 262144 --max-num-seqs 16 --max-num-batched-tokens 1024
      --gpu-memory-utilization 0.9 --no-enable-prefix-caching --language-model-only
    variables: &fewer_variables
      {VLLM_SKIP_WARMUP: true, VLLM_COMPACT_GDN: 1, VLLM_USE_NAIVE_MAMBA_CACHE_SHARING: 1}
  - <<: *agent_world
    name: Ornith-1.0-35B
    images: true
    flags: >-
      --max-model-len 262144 --max-num-seqs 16 --max-num-batched-tokens 1024
      --gpu-memory-utilization 0.9 --no-enable-prefix-caching --limit-mm-per-prompt '{"image": 16}'

  - name: Qwen3.5-122B-A10B-FP8
    model: Qwen3.5-122B-A10B
    weights: FP8 by block
    cards: 4
    mode: compile
    flags: >-
      --max-model-len 262144 --max-num-seqs 16 --max-num-batched-tokens 4096
      --gpu-memory-utilization 0.75 --block-size 128 --enable-prefix-caching
      --enable-expert-parallel --language-model-only
    variables: *hybrid_variables
    buckets: {<<: *hybrid_buckets, PROMPT_BS: [1, 1, 16], DECODE_BS: [1, 1, 16]}

  - name: Qwen3.5-397B-A17B-FP8
    model: Qwen3.5-397B-A17B
    weights: FP8 by block
    cards: 8
    mode: compile
    flags: >-
      --max-model-len 262144 --max-num-seqs 16 --max-num-batched-tokens 4096
      --gpu-memory-utilization 0.85 --enable-prefix-caching --enable-expert-parallel
      --language-model-only --num-gpu-blocks-override 3392
    variables: *fewer_variables

  - name: Qwen3-Coder-Next
    model: Qwen3-Next-80B-A3B
    weights: bfloat16
    cards: 4
    mode: compile
    flags: >-
      --max-model-len 262144 --max-num-seqs 8 --max-num-batched-tokens 8192
      --gpu-memory-utilization 0.85 --block-size 128 --enable-prefix-caching
    variables: *fewer_variables
