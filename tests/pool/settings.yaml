# Every setting of ours and of the tested versions of vLLM, by what it means for the pool's key.
# When a test names a new one, read what it does. If it changes K, V or a state, add it to
# hpu_attn/vllm_plugin/connector/identity.py, so that it enters only where it is not at its default.
#
#   in_key     The key holds it, or what it leads to.
#   refused    Start-up refuses the values that would matter.
#   rounding   It changes only the last bits, as the other requests of a batch do too.
#   no_effect  K, V and states do not depend on it, or it serves only what hpu_attn never runs.
#   by_field   A group of settings with a section of its own.

Settings:
  in_key:
    device exact_logits fp32_softmax fp8_by_channel profile unverified_model
  rounding:
    compile_by_layer contiguous cpu_build graphs kernel
  no_effect:
    bucket_file bucket_ranges bucket_strategy bucketing decode_graphs defrag defrag_threshold
    drop_in exponential_buckets full_warmup given graph_reserved_mem prompt_graphs record_steps
    skip_warmup

Options:
  by_field:
    profile settings
  in_key:
    arithmetic cache_dtype device
  rounding:
    graphs kernel
  no_effect:
    bucketing max_capture_size prefix_caching remaps_blocks

Profile:
  in_key:
    block_size fp8_max
  no_effect:
    bandwidth_gb_s calibration decode_graphs gathered_block_cost hysteresis memory_gb name
    prompt_graphs provenance sdpa_shared_block_cost sdpa_shared_query_cost seconds_per_graph
    shared_block_cost shared_query_cost sliced_block_cost
    attention_tflops collective_us expert_passes experts_us fp8_experts_us fp8_tflops launch_us
    link_gb_s matrix_tflops tile_tokens

VllmConfig:
  by_field:
    attention_config cache_config device_config kernel_config kv_transfer_config load_config
    lora_config model_config parallel_config scheduler_config
  in_key:
    additional_config quant_config
  refused:
    aux_output_config model_share_config offload_config watermark_config weight_transfer_config
  rounding:
    compilation_config optimization_level
  no_effect:
    diffusion_config ec_events_config ec_manager_config ec_transfer_config engram_config instance_id
    kv_events_config logging_config mamba_config num_hash_lookahead_tokens observability_config
    performance_mode profiler_config reasoning_config shutdown_timeout speculative_config
    structured_outputs_config watchdog_config

ModelConfig:
  in_key:
    code_revision config_format disable_sliding_window dtype hf_config hf_config_path hf_overrides
    hf_text_config max_model_len model model_class_overrides model_impl model_weights
    override_attention_dtype override_generation_config quantization revision seed trust_remote_code
    word_embeddings_untied_by_checkpoint
  refused:
    checkpoint_prepare_on_startup enable_prompt_embeds enable_return_routed_experts
    enable_sleep_mode enable_trace_replay logits_processors masked_token_ids quantization_config
    return_sampling_mask
  rounding:
    enforce_eager
  no_effect:
    allow_deprecated_quantization allowed_local_media_path allowed_media_domains
    convert runner
    disable_cascade_attn enable_cumem_allocator enable_nccl_comm_suspend generation_config hf_token
    io_processor_plugin is_submodel_config logprobs_mode max_logprobs multimodal_config
    pooler_config renderer_num_workers served_model_name skip_tokenizer_init sleep_mode_backend
    sleep_mode_offload_cudagraph sleep_preserve_parameter_names spec_target_max_model_len tokenizer
    tokenizer_mode tokenizer_revision use_fp64_gumbel

CacheConfig:
  in_key:
    block_size cache_dtype kv_sharing_fast_prefill sliding_window
  refused:
    calculate_kv_scales is_attention_free kv_cache_dtype_skip_layers kv_offloading_size
    mamba_cache_dtype mamba_ssm_cache_dtype sliding_window_cache_dtype
  no_effect:
    _block_size_resolved _extensible_kv_cache_resolved cache_hit_alignment_tokens
    effective_attention_block_size enable_extensible_kv_cache enable_mamba_fine_grained_prefix_cache
    enable_mamba_shared_prefix_checkpoint enable_prefix_caching gpu_memory_utilization
    hash_block_size kv_cache_layout kv_cache_max_concurrency kv_cache_memory_bytes
    kv_cache_size_tokens kv_offloading_backend mamba_block_size mamba_cache_mode
    mamba_page_size_padded num_cpu_blocks num_gpu_blocks
    num_gpu_blocks_override prefix_cache_retention_interval prefix_caching_hash_algo
    prefix_match_unit replayssm_buffer_len skip_page_size_padded swa_bounded_replay
    use_kda_recoverssm use_replayssm user_specified_block_size user_specified_mamba_block_size

ParallelConfig:
  in_key:
    pipeline_parallel_size tensor_parallel_size worker_cls
  refused:
    decode_context_parallel_size enable_batch_sharded_sampling enable_dbo
    enable_eplb expert_placement_strategy prefill_context_parallel_size
  rounding:
    enable_expert_parallel
  no_effect:
    _all2all_backend_auto_one_sided _allow_auto_resolve_cp_interleave_size _api_process_count
    _api_process_rank _coord_store_port _data_parallel_master_port_list _numa_bind_auto
    all2all_backend all2all_timeout_seconds assigned_physical_gpu_ids cp_kv_cache_interleave_size
    cpu_distributed_timeout_seconds data_parallel_backend
    data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
    data_parallel_hybrid_lb data_parallel_index data_parallel_master_ip data_parallel_master_port
    data_parallel_rank data_parallel_rank_local data_parallel_rpc_port data_parallel_size
    data_parallel_size_local
    dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
    dcp_kv_cache_interleave_size dcp_q_replicate disable_custom_all_reduce
    disable_nccl_for_dp_synchronization distributed_executor_backend distributed_timeout_seconds
    dp_sync_interval elastic_ep_max_dp_size enable_elastic_ep enable_ep_weight_filter
    enable_fault_tolerance enable_hc_sp enable_shm_tensor_arena eplb_config fault_tolerance_config
    is_moe_model master_addr master_port max_parallel_loading_workers mori_ep_v2 nnodes node_rank
    numa_bind numa_bind_cpus numa_bind_nodes placement_group rank ray_runtime_env
    ray_workers_use_nsight sd_worker_cls ubatch_size worker_extension_cls world_size

SchedulerConfig:
  rounding:
    enable_chunked_prefill long_prefill_token_threshold max_num_batched_tokens
    max_num_scheduled_tokens max_num_seqs
  no_effect:
    async_scheduling async_scheduling_depth cache_aware_admission_threshold
    cache_aware_admission_window disable_chunked_mm_input disable_hybrid_kv_cache_manager
    enable_prefill_hold encoder_cache_size is_multimodal_model long_prefill_token_threshold_adaptive
    max_async_kv_loads_per_step max_long_partial_prefills max_num_active_seqs
    max_num_encoder_input_tokens max_num_inflight_kv_loads max_num_partial_prefills
    max_num_queued_reqs max_num_queued_tokens policy pp_microbatch_min_tokens prefill_hold_max_wait
    prefill_hold_ttft_weight prefill_schedule_interval runner_type scheduler_cls
    scheduler_reserve_full_isl stream_interval watermark

DeviceConfig:
  no_effect:
    device device_type

LoadConfig:
  in_key:
    download_dir ignore_patterns load_format model_loader_extra_config
  refused:
    release_weight_page_cache
  no_effect:
    device pt_load_map_location safetensors_load_strategy safetensors_prefetch_block_size
    safetensors_prefetch_num_threads shuffle_safetensors_files use_tqdm_on_load

AttentionConfig:
  in_key:
    use_non_causal
  refused:
    backend hisparse_config
  no_effect:
    backend_per_kind disable_flashinfer_q_quantization flash_attn_max_num_splits_for_cuda_graph
    flash_attn_version flashinfer_paged_backend flex_attn_block_m flex_attn_block_n
    flex_attn_kv_block_size flex_attn_q_block_size indexer_decode_cp indexer_kv_dtype
    indexer_logits_dtype indexer_sparse_logits minimax_m3_indexer_cp minimax_m3_msa_decode_backend
    mla_prefill_backend sparse_mla_force_mqa sparse_mla_prefill_workspace_factor sparse_mla_shard_q
    sparse_mla_shard_q_min_tokens sparse_mla_shard_q_mode tokenspeed_mla_min_split_kv
    tq_max_kv_splits_for_cuda_graph trtllm_ragged_backend use_fp4_indexer_cache
    use_prefill_decode_attention use_prefill_query_quantization use_trtllm_attention

KernelConfig:
  refused:
    moe_backend
  rounding:
    ir_op_priority
  no_effect:
    amd_kernels b12x_moe_uncompressed_scales deepep_v2_do_cpu_sync deepep_v2_do_expand
    enable_bf16x3_router_gemm enable_cutedsl_warmup enable_flashinfer_autotune
    enable_flashinfer_mm_encoder_autotune enable_jit_warmup enable_rocm_aiter_gemm_warmup
    enable_rocm_segmented_attn_autotune flashinfer_sparse_mla_kernel linear_backend
    linear_backend_per_quant monokernel rdna_hybrid_w4a16_prefill_dequant
    sparse_indexer_topk_backend step5_attention_backend

LoRAConfig:
  in_key:
    target_modules
  refused:
    default_mm_loras enable_embedding_modules enable_tower_connector_lora fully_sharded_loras
    lora_dtype specialize_active_lora
  no_effect:
    enable_mixed_moe_lora_format enable_moe_shared_loras max_cpu_loras max_expert_lora_rank
    max_lora_cls_labels max_lora_rank max_loras split_k_reduction

KVTransferConfig:
  in_key:
    kv_connector_extra_config
  refused:
    enable_kv_checksum
  no_effect:
    enable_permute_local_kv engine_id kv_buffer_device kv_buffer_size kv_connector
    kv_connector_module_path kv_ip kv_load_failure_policy kv_parallel_size kv_port kv_rank kv_role

variables:
  in_key:
    VLLM_API_KEY VLLM_MLA_DISABLE VLLM_MODEL_REDIRECT_PATH VLLM_MOE_ROUTING_SIMULATION_STRATEGY
    VLLM_PLUGINS VLLM_PP_LAYER_PARTITION VLLM_USE_HW_AGNOSTIC VLLM_USE_MODELSCOPE
  rounding:
    VLLM_BATCH_INVARIANT VLLM_FLOAT32_MATMUL_PRECISION
  no_effect:
    AITER_SITUV2_A8W4 AZURE_STORAGE_* CMAKE_BUILD_TYPE CUDA_HOME CUDA_VISIBLE_DEVICES FORCE_COLOR
    K_SCALE_CONSTANT LD_LIBRARY_PATH LOCAL_RANK MAX_JOBS MOONCAKE_* NO_COLOR NVCC_THREADS
    Q_SCALE_CONSTANT S3_* VERBOSE VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN
    VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE VLLM_ALLOW_INSECURE_SERIALIZATION
    VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_ALLREDUCE_USE_FLASHINFER
    VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_ASSETS_CACHE
    VLLM_ASSETS_CACHE_MODEL_CLEAN VLLM_AUDIO_FETCH_TIMEOUT VLLM_B12X_MOE_FP4_FORCE_A16
    VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER VLLM_BUILD_*
    VLLM_CACHE_ROOT VLLM_CHAT_TEMPLATE_FUEL VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT
    VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD VLLM_COMPILE_CACHE_SAVE_FORMAT
    VLLM_COMPILE_ON_ONE_RANK VLLM_COMPUTE_NANS_IN_LOGITS VLLM_CONFIDENTIAL_COMPUTE
    VLLM_CONFIGURE_LOGGING VLLM_CONFIG_ROOT VLLM_CPU_* VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME
    VLLM_CUDART_SO_PATH VLLM_CUDA_COMPATIBILITY_PATH VLLM_CUSTOM_SCOPES_FOR_PROFILING
    VLLM_DBO_COMM_SMS VLLM_DCP_Q_REPLICATE VLLM_DEBUG_DUMP_PATH VLLM_DEBUG_LOG_API_SERVER_RESPONSE
    VLLM_DEBUG_MFU_METRICS VLLM_DEBUG_WORKSPACE VLLM_DEEPEP* VLLM_DEEP_GEMM_WARMUP
    VLLM_DISABLED_KERNELS VLLM_DISABLE_COMPILE_CACHE VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION
    VLLM_DISABLE_LOG_LOGO VLLM_DISABLE_PYNCCL VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_DISTRIBUTED_USE_SPLIT_GROUP VLLM_DOCKER_BUILD_CONTEXT
    VLLM_DO_NOT_TRACK VLLM_DP_* VLLM_DSV41_EXPERT_COUNTS VLLM_EC_SIDE_CHANNEL_HOST
    VLLM_EC_SIDE_CHANNEL_PORT VLLM_ELASTIC_EP_DRAIN_REQUESTS VLLM_ELASTIC_EP_SCALE_UP_LAUNCH
    VLLM_ENABLE_COHERE_API VLLM_ENABLE_CUDAGRAPH_GC VLLM_ENABLE_CUDA_COMPATIBILITY
    VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE VLLM_ENABLE_GEMM_RS VLLM_ENABLE_HPC_OPS
    VLLM_ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE
    VLLM_ENABLE_PREGRAD_PASSES VLLM_ENABLE_RESPONSES_API_STORE VLLM_ENABLE_STARTUP_PLAN
    VLLM_ENABLE_V1_MULTIPROCESSING VLLM_ENFORCE_STRICT_TOOL_CALLING VLLM_ENGINE_ITERATION_TIMEOUT_S
    VLLM_ENGINE_READY_TIMEOUT_S VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_FASTSAFETENSORS_QUEUE_SIZE
    VLLM_FLASHINFER_* VLLM_FORCE_AOT_LOAD VLLM_FP8_MOE_REQUANT VLLM_FP8_MOE_REQUANT_ACT
    VLLM_GC_DEBUG VLLM_GDN_DECODE_KERNEL VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS
    VLLM_GPT_OSS_SYSTEM_TOOL_MCP_LABELS VLLM_GPU_NIC_PCIE_MAPPING VLLM_GPU_SYNC_CHECK
    VLLM_HAS_FLASHINFER_CUBIN VLLM_HOST_IP VLLM_HTTP_MAX_REQUEST_BODY_SIZE
    VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_HUMMING_* VLLM_IMAGE_FETCH_TIMEOUT VLLM_IMAGE_TAG
    VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_KIMI_K3_AUX_ATTN_RES_STREAM VLLM_KIMI_K3_GEMM_AR
    VLLM_KIMI_K3_GEMM_RS VLLM_KIMI_K3_HYBRID_EP_MOE VLLM_KIMI_K3_LOW_LATENCY_DECODE
    VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT VLLM_KV_CACHE_LAYOUT VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
    VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS VLLM_LOGGING_* VLLM_LOG_BATCHSIZE_INTERVAL
    VLLM_LOG_MODEL_INSPECTION VLLM_LOG_STATS_INTERVAL VLLM_LOOPBACK_IP VLLM_LORA_DISABLE_PDL
    VLLM_LORA_ENABLE_DUAL_STREAM VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST
    VLLM_MAIN_CUDA_VERSION VLLM_MARLIN_* VLLM_MAX_* VLLM_MEDIA_*
    VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS VLLM_MM_HASHER_ALGORITHM VLLM_MOE_LOCALIZE_BACKFILL
    VLLM_MOE_SKIP_PADDING VLLM_MOE_USE_DEEP_GEMM VLLM_MOONCAKE_*
    VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD VLLM_MORI_EP_V2 VLLM_MQ_MAX_CHUNK_BYTES_MB
    VLLM_MSGPACK_ZERO_COPY_THRESHOLD VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD
    VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD VLLM_NCCL_INCLUDE_PATH
    VLLM_NCCL_SO_PATH VLLM_NIC_SELECTION_VARS VLLM_NIXL_* VLLM_NO_USAGE_STATS
    VLLM_NVTX_SCOPES_FOR_PROFILING VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME VLLM_P2P_*
    VLLM_PATTERN_MATCH_DEBUG VLLM_PLE_CPU_OFFLOAD VLLM_PORT VLLM_PP_TRANSPORT
    VLLM_PREFIX_CACHE_RETENTION_INTERVAL VLLM_PROCESS_NAME_PREFIX VLLM_RAISE_ON_LOGIT_NANS
    VLLM_RANDOMIZE_DP_DUMMY_INPUTS VLLM_RAY_* VLLM_REGEX_COMPILATION_TIMEOUT_S VLLM_RELOAD_MODE
    VLLM_REPLICATE_EMBED VLLM_REQUEST_BODY_LOG_LEVEL VLLM_RESIDUAL_SP_MIN_TOKENS
    VLLM_RINGBUFFER_WARNING_INTERVAL VLLM_ROCM_* VLLM_RPC_BASE_PATH VLLM_RUST_FRONTEND_PATH
    VLLM_SERVER_DEV_MODE VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD
    VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_SKIP_MODEL_NAME_VALIDATION VLLM_SKIP_P2P_CHECK
    VLLM_SKIP_PRECOMPILED_VERSION_SUFFIX VLLM_SKIP_VERSION_SUFFIX
    VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB VLLM_SPARSE_INDEXER_MAX_LOGITS_MB
    VLLM_SSM_CONV_STATE_LAYOUT VLLM_STEP5_SHARD_SP_SHARED_EXPERT VLLM_STRICT_QUANT_SCHEME
    VLLM_SYSTEM_START_DATE VLLM_TARGET_DEVICE VLLM_TEST_FORCE_FP8_MARLIN VLLM_TEST_FORCE_LOAD_FORMAT
    VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS
    VLLM_TPU_USING_PATHWAYS VLLM_TRACE_FUNCTION VLLM_TRITON_* VLLM_TUNED_CONFIG_FOLDER
    VLLM_USAGE_SOURCE VLLM_USAGE_STATS_SERVER VLLM_USE_AOT_COMPILE VLLM_USE_BREAKABLE_CUDAGRAPH
    VLLM_USE_BYTECODE_HOOK VLLM_USE_DEEP_GEMM VLLM_USE_DEEP_GEMM_E8M0
    VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES VLLM_USE_DIRECT_DCP_A2A VLLM_USE_DIRECT_DCP_KV_GATHER
    VLLM_USE_DIRECT_DCP_Q_GATHER VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT VLLM_USE_FASTOKENS
    VLLM_USE_FLASHINFER_MOE_INT4 VLLM_USE_FLASHINFER_SAMPLER VLLM_USE_FUSED_MOE_GROUPED_TOPK
    VLLM_USE_FUSED_MQA_TOPK VLLM_USE_LAYERNAME VLLM_USE_LOCALITY_DOMAINS VLLM_USE_MEGA_AOT_ARTIFACT
    VLLM_USE_NCCL_SYMM_MEM VLLM_USE_OINK_OPS VLLM_USE_PRECOMPILED VLLM_USE_PRECOMPILED_RUST
    VLLM_USE_RAY_* VLLM_USE_RUST_BENCH VLLM_USE_RUST_FRONTEND VLLM_USE_SIMPLE_KV_OFFLOAD
    VLLM_USE_SPINLOOP_EXT VLLM_USE_STANDALONE_COMPILE VLLM_USE_TRITON_AWQ VLLM_USE_V2_MODEL_RUNNER
    VLLM_V1_OUTPUT_PROC_CHUNK_SIZE VLLM_V1_USE_OUTLINES_CACHE VLLM_VIDEO_FETCH_TIMEOUT
    VLLM_VIDEO_LOADER_BACKEND VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY
    VLLM_WEIGHT_OFFLOADING_DISABLE_UVA VLLM_WORKER_MULTIPROC_METHOD
    VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS VLLM_WSL2_ENABLE_PIN_MEMORY VLLM_XGRAMMAR_CACHE_MB
    VLLM_XLA_* VLLM_XPU_* VLLM_ZENTORCH_WEIGHT_PREPACK V_SCALE_CONSTANT
