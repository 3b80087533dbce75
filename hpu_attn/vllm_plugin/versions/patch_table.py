"""Every patch of vLLM: what it changes, with what, why, in which releases, and when.

`wrapping.apply` makes the patches of one moment from this table, in the table's order. Those of
single objects, for a while and in subclasses are made where they are needed, and `wrapping`
refuses any that is not listed here. The table holds only names, so it imports nothing of vLLM.
"""

from hpu_attn.vllm_plugin.versions.patch_record import Patch, Way, When

_ASYNC_LLM = "vllm.v1.engine.async_llm:AsyncLLM"
_LLM_ENGINE = "vllm.v1.engine.llm_engine:LLMEngine"
_CORE = "vllm.v1.engine.core:EngineCore"
_CORE_PROCESS = "vllm.v1.engine.core:EngineCoreProc"
_EXECUTOR = "vllm.v1.executor.multiproc_executor:MultiprocExecutor"
_WORKER_PROCESS = "vllm.v1.executor.multiproc_executor:WorkerProc"
_MESSAGES = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"

PATCHES: dict[When, list[Patch]] = {
    When.PLATFORM_LOADS: [
        Patch(
            Way.EDIT,
            "vllm.envs:environment_variables",
            "versions.patches:choose_first_runner",
            "vLLM has two model runners, and `steps.py` reads the output that is made for the "
            "first.",
            before="0.35",
        ),
        Patch(
            Way.EDIT,
            "vllm.envs:environment_variables",
            "versions.patches:declare_flags",
            "vLLM would warn that it does not know our flags.",
        ),
        Patch(
            Way.FILTER_LOG,
            [
                "vllm.entrypoints.cli.run_batch:args: %s",
                "vllm.entrypoints.openai.run_batch:args: %s",
            ],
            "versions.server.arguments:mask_secrets",
            "vLLM logs its arguments, with keys and passwords, before a plugin can take those out.",
        ),
        Patch(
            Way.FILTER_LOG,
            "vllm.entrypoints.grpc_server:args: %s",
            "versions.server.arguments:mask_secrets",
            "The gRPC server logs its arguments too.",
            before="0.30",
        ),
        Patch(
            Way.FILTER_LOG,
            [
                "vllm.entrypoints.launchers.grpc_server:args: %s",
                "vllm.entrypoints.launchers.run_batch:args: %s",
            ],
            "versions.server.arguments:mask_secrets",
            "The gRPC server and batch runs log their arguments too.",
            since="0.30",
        ),
        Patch(
            Way.FILTER_LOG,
            "vllm.entrypoints.serve.utils.api_utils:args: %s",
            "versions.server.arguments:mask_secrets",
            "`vllm serve` and `vllm.LLM` log their arguments too.",
            before="0.35",
        ),
        Patch(
            Way.FILTER_LOG,
            "vllm.entrypoints.common.startup:args: %s",
            "versions.server.arguments:mask_secrets",
            "`vllm serve` and `vllm.LLM` log their arguments too.",
            since="0.35",
        ),
        Patch(
            Way.FILTER_LOG,
            "vllm.entrypoints.launcher:port %s is used by process %s",
            "versions.server.arguments:drop_command_line",
            "At shutdown vLLM logs the command of any process that shares its port, keys and all.",
            before="0.30",
        ),
        Patch(
            Way.FILTER_LOG,
            "vllm.entrypoints.launchers.launcher:port %s is used by process %s",
            "versions.server.arguments:drop_command_line",
            "At shutdown vLLM logs the command of any process that shares its port, keys and all.",
            since="0.30",
        ),
        Patch(
            Way.REPLACE,
            "torch.accelerator:empty_cache",
            "versions.patches:empty_no_cache",
            "vLLM calls it at shutdown, and it raises on both of our devices.",
        ),
        Patch(
            Way.EDIT,
            "torch:accelerator",
            "versions.patches:empty_no_host_cache",
            "vLLM also calls `empty_host_cache` at shutdown, which raises, or which torch 2.11 "
            "lacks.",
        ),
        Patch(
            Way.FILTER_LOG,
            "vllm.utils.import_utils:torchcodec",
            "versions.multimodal:hide_missing_decoder",
            "vLLM would print a traceback because a decoder of video is not installed.",
        ),
        Patch(
            Way.FILTER_LOG,
            "vllm.config.model:model_class_overrides",
            "versions.multimodal:hide_replaced_class",
            "Each process would warn that a replaced model class is meant for debugging.",
        ),
    ],
    When.FRONT_END_STARTS: [
        Patch(
            Way.WRAP,
            "vllm.engine.arg_utils:EngineArgs.create_model_config",
            "versions.models:create_checked_config",
            "The platform's hook comes after vLLM has set up the model's quantization and "
            "kernels, which can fail first and name another cause.",
        ),
        Patch(
            Way.WRAP,
            "vllm.engine.arg_utils:EngineArgs.create_model_config",
            "versions.pool_arguments:note_config_files",
            "The KV pool must know the configuration files as the front end read them, long "
            "before a worker reads the weights.",
        ),
        Patch(
            Way.WRAP,
            "vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args",
            "versions.models:set_default_limits",
            "Offline, every step of a pooling model would have 8,192 tokens. glibc maps tensors of "
            "that size anew each time, and the page faults took a quarter of the CPU's time.",
        ),
        Patch(
            Way.WRAP,
            "vllm.engine.arg_utils:EngineArgs.create_speculative_config",
            "versions.drafters:create_checked_config",
            "A draft model needs the corrections and checks of any model, and only once.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.model_executor.models.registry:_run_in_subprocess",
            "versions.models:run_in_this_process",
            "vLLM inspects a model's class in a new process, which costs a second import of vLLM.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.model_executor.models.registry:_try_inspect_model_cls",
            "versions.models:inspect_class",
            "The cause of a failure would reach only the log, and a multimodal class would go on "
            "to load its image processor.",
        ),
        Patch(
            Way.WRAP,
            "vllm.renderers.base:BaseRenderer._process_multimodal",
            "versions.image_inputs:process_images",
            "vLLM would let a client name its image, and send the engine one that the tower "
            "cannot take.",
        ),
        Patch(
            Way.PRECEDE,
            "vllm.entrypoints.chat_utils:BaseMultiModalItemTracker._validate_add",
            "versions.image_loading:check_modality",
            "vLLM would blame the checkpoint, or advise a flag that changes nothing.",
            before="0.35",
        ),
        Patch(
            Way.PRECEDE,
            "vllm.renderers.chat_utils.item_tracker:BaseMultiModalItemTracker._validate_add",
            "versions.image_loading:check_modality",
            "vLLM would blame the checkpoint, or advise a flag that changes nothing.",
            since="0.35",
        ),
        Patch(
            Way.REPLACE,
            "vllm.multimodal.media:MediaConnector.load_from_url_async",
            "versions.image_loading:load_async",
            "vLLM would fetch from any address, and answer some bad images with a 500.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.multimodal.media:MediaConnector.load_from_url",
            "versions.image_loading:load",
            "An offline engine must load an image as the server does.",
        ),
        Patch(
            Way.PRECEDE,
            "vllm.config:ModelConfig._verify_quantization",
            "versions.fp8_descriptions:describe_as_fp8",
            'The checkpoints of ModelOpt and FBGEMM hold the tensors of "fp8" under another '
            "description.",
        ),
        Patch(
            Way.WRAP,
            "vllm.config:ModelConfig._verify_quantization",
            "versions.four_bit:name_the_format",
            "vLLM names a four-bit format by the GPU kernel that it picks, and overrules "
            "--quantization fp8 for MXFP4.",
        ),
        Patch(
            Way.EDIT,
            "vllm.model_executor.models.config:MODELS_CONFIG_MAP",
            "versions.models:drop_forced_backends",
            "All that the entries for Gemma 4 do is to force one of the GPU's attention backends.",
        ),
        Patch(
            Way.EDIT,
            "vllm.model_executor.models.config:MODELS_CONFIG_MAP",
            "versions.models:drop_jina_rotary",
            "The entry serves Jina's variant alone, and fails on a file of transformers 5.",
        ),
    ],
    When.FLAGS_ARE_PARSED: [
        Patch(
            Way.WRAP,
            "vllm.engine.arg_utils:EngineArgs.from_cli_args",
            "versions.server.arguments:read_with_keys",
            "Only here are the API keys known. Some ways of serving would not ask for them, and "
            "the KV pool must learn of a sole key.",
        ),
        Patch(
            Way.WRAP,
            "vllm.entrypoints.cli.serve:run_multi_api_server",
            "versions.server.supervisor:supervise",
            "Several API servers must find the same counters, wait for a long warm-up, and not "
            "outlast a start that has failed.",
        ),
        Patch(
            Way.WRAP,
            "vllm.v1.utils:APIServerProcessManager.shutdown",
            "versions.server.supervisor:wait_for_last_answers",
            "vLLM would kill the API servers just as their drain ends, before their last answers.",
        ),
    ],
    When.EVERY_PROCESS_STARTS: [
        Patch(
            Way.REPLACE,
            "vllm.config:VllmConfig._resolve_mm_embedding_inputs",
            "versions.image_caches:keep_embeddings_off",
            "vLLM would turn --enable-mm-embeds on for any engine that loads from a KV connector.",
            since="0.30",
        ),
        Patch(
            Way.REPLACE,
            "vllm.config.model:processor_has_attr",
            "versions.models:has_no_processor",
            "To learn whether a model transcribes speech, vLLM would import its image processor.",
            since="0.35",
        ),
        Patch(
            Way.EDIT,
            "vllm:ModelRegistry",
            "versions.models:register_llamas",
            "vLLM leaves these families to transformers' code, where our fused RoPE and all- "
            "reduce do not apply.",
            since="0.35",
        ),
        Patch(
            Way.EDIT,
            "vllm:ModelRegistry",
            "versions.hybrids:register_qwen3_5",
            "vLLM's module for Qwen3.5 imports its image code, and with it torchvision.",
        ),
        Patch(
            Way.EDIT,
            "vllm:ModelRegistry",
            "versions.drafters:register_qwen_heads",
            "So does its module for Qwen3.5's MTP head.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.config:SpeculativeConfig.use_eagle",
            "versions.drafters:keeps_whole_hits",
            "With a head, vLLM would compute the last block of each prefix hit again.",
            before="0.35",
        ),
        Patch(
            Way.REPLACE,
            "vllm.sampling_params:SamplingParams._validate_spec_decode",
            "versions.drafters:allow_every_parameter",
            "With speculation, vLLM would refuse min_p and logit_bias.",
            before="0.35",
        ),
    ],
    When.ENGINE_IS_CONFIGURED: [
        Patch(
            Way.WRAP,
            "vllm.config:SchedulerConfig.get_scheduler_cls",
            "versions.scheduler:choose_corrected",
            "Any scheduler that vLLM or a user chooses needs our corrections.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.v1.core.sched.output:strip_covered_mm_data",
            "versions.multimodal:keep_all_pixels",
            "vLLM sends no pixels of an image that the prefix cache holds, though the request "
            "needs them once it has been preempted.",
            since="0.30",
        ),
        *(
            Patch(
                Way.WRAP,
                target,
                "versions.image_caches:cache_in_front_end_only",
                "The front end would assume that the engine has each image that it has processed, "
                "also that of a request which was then refused.",
                since=since,
                before=before,
            )
            for target, since, before in [
                ("vllm.multimodal.registry:MultiModalRegistry._get_cache_type", None, "0.35"),
                ("vllm.multimodal.cache.factories:_get_cache_type", "0.35", None),
            ]
        ),
        Patch(
            Way.WRAP,
            "vllm.v1.core.kv_cache_utils:_gen_mm_extra_hash_keys",
            "versions.image_caches:keys_of_every_image",
            "The key of a block that a decode fills would hold only the prompt's last image.",
            before="0.35",
        ),
        # The errors of requests
        Patch(
            Way.WRAP,
            "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
            "versions.request_errors:process_and_check",
            "The platform's `validate_request` sees no model, EOS ids or tokenized bad words.",
        ),
        Patch(
            Way.WRAP,
            "vllm.v1.engine.output_processor:RequestOutputCollector.put",
            "versions.request_errors:put_cause",
            "The server would drop the cause of a request that has failed.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.generate",
            "versions.request_errors:check_stream",
            "A stream's generator first runs after the server has sent a 200.",
        ),
        # The processes of an engine
        Patch(
            Way.PRECEDE,
            [f"{_CORE_PROCESS}.__init__", f"{_WORKER_PROCESS}.__init__"],
            "versions.processes:guard_process",
            "vLLM notices neither a thread that dies nor a parent that is killed.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.__init__",
            "versions.processes:guard_api_server",
            "One of several API servers would outlive their parent, which holds the engine.",
        ),
        Patch(
            Way.WRAP,
            "vllm.v1.engine.utils:wait_for_engine_startup",
            "versions.processes:wait_for_start",
            "vLLM would swallow a signal here, and its workers would finish their warm-up. It "
            "would also join the replicas of a model with experts.",
        ),
        Patch(
            Way.WRAP,
            f"{_EXECUTOR}.start_worker_monitor",
            "versions.processes:monitor_workers",
            "A headless node waits here, and would end with a status of 0 after a worker's death.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_WORKER_PROCESS}.worker_busy_loop",
            "versions.rank_failures:watch_calls",
            "vLLM logs a worker's exception and takes the next call, so the ranks fall out of "
            "step.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_EXECUTOR}.start_worker_monitor",
            "versions.rank_failures:watch_workers",
            "On cards the other ranks wait in a collective for the one that has failed.",
        ),
        # Replicas
        Patch(
            Way.REPLACE,
            "vllm.v1.engine.core:DPEngineCoreProc",
            "versions.replicas:independent_engine",
            "With experts, vLLM's replicas would exchange tokens in every layer.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.v1.engine.coordinator:DPCoordinatorProc",
            "versions.replicas:Coordinator",
            "It would keep the replicas of a model with experts in step, and would outlive a "
            "parent that is killed.",
        ),
        Patch(
            Way.WRAP,
            "vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
            "versions.replicas:monitor_replicas",
            "Under Ctrl-C an idle replica ends first, and vLLM would cut the others' drain short.",
        ),
        # The drain at shutdown
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.__init__",
            "versions.server.draining:add_drain",
            "Each engine needs a record of how far its shutdown is.",
        ),
        Patch(
            Way.WRAP,
            f"{_ASYNC_LLM}.shutdown",
            "versions.server.draining:drain_and_shut_down",
            "vLLM would first stop the tokenizer and the engine's intake, which admitted calls "
            "need.",
        ),
        Patch(
            Way.PRECEDE,
            [f"{_ASYNC_LLM}.generate", f"{_ASYNC_LLM}.encode"],
            "versions.server.draining:refuse_after_drain",
            "A request would wait for ever for an engine that has stopped.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.check_health",
            "versions.server.draining:fail_while_draining",
            "A load balancer must send no more to a server that drains.",
        ),
        Patch(
            Way.WRAP,
            f"{_CORE_PROCESS}._reject_add_in_shutdown",
            "versions.server.draining:reject_with_cause",
            "An engine that drains would abort a new request, which vLLM answers with 200 and no "
            "text.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_CORE_PROCESS}.run_busy_loop",
            "versions.server.draining:shield_workers",
            "Ctrl-C and systemd signal every process, and a drain needs the workers.",
        ),
        # /health
        Patch(
            Way.ADD,
            f"{_CORE_PROCESS}.waits_since",
            "versions.server.health:NOT_WAITING",
            "The engine must remember since when its steps have computed nothing.",
        ),
        Patch(
            Way.ADD,
            f"{_CORE_PROCESS}.process_id",
            "versions.server.health:process_id",
            "The front end watches whether the engine's process uses the CPU.",
        ),
        Patch(
            Way.ADD,
            f"{_CORE_PROCESS}.seconds_of_empty_steps",
            "versions.server.health:seconds_of_empty_steps",
            "The front end calls it to learn whether the engine still ends steps.",
        ),
        Patch(
            Way.WRAP,
            f"{_CORE_PROCESS}._process_engine_step",
            "versions.server.health:note_empty_steps",
            "An engine also stands still if its steps compute nothing for the requests that wait.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.check_health",
            "versions.server.health:fail_while_stalled",
            "vLLM's check fails only once the engine has died.",
        ),
        # Calls that our workers do not serve. One that fails in the engine leaves it paused,
        # or leaves the ranks' answers out of step.
        Patch(
            Way.PRECEDE,
            [f"{_ASYNC_LLM}.sleep", f"{_LLM_ENGINE}.sleep"],
            "translation.controls:check_sleep",
            "Our graphs hold the addresses of the weights and the cache.",
        ),
        Patch(
            Way.PRECEDE,
            [f"{_ASYNC_LLM}.collective_rpc", f"{_LLM_ENGINE}.collective_rpc"],
            "translation.controls:check_rpc",
            "Our workers cannot update their weights.",
        ),
        Patch(
            Way.PRECEDE,
            [
                f"{_ASYNC_LLM}.start_profile",
                f"{_ASYNC_LLM}.stop_profile",
                f"{_LLM_ENGINE}.start_profile",
                f"{_LLM_ENGINE}.stop_profile",
            ],
            "translation.controls:check_profiler",
            "Without a configured profiler the call would fail in the workers.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.checkpoint_prepare",
            "translation.controls:refuse_checkpoint_prepare",
            "Our workers lack this call.",
            since="0.27",
        ),
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.compute_weight_checksums",
            "translation.controls:refuse_weight_checksums",
            "Our workers lack this call.",
            since="0.35",
        ),
        Patch(
            Way.PRECEDE,
            [f"{_ASYNC_LLM}.release_kv_cache_memory", f"{_LLM_ENGINE}.release_kv_cache_memory"],
            "translation.controls:refuse_release_of_cache",
            "Our workers lack this call.",
            since="0.35",
        ),
        # LoRA
        Patch(
            Way.WRAP,
            f"{_CORE}.add_request",
            "versions.lora:add_request",
            "An adapter is loaded before its request is queued, so that a bad one fails no step.",
        ),
        *(
            Patch(
                Way.REPLACE,
                f"{_CORE}.{call}",
                f"versions.lora:{call}",
                "Our engine core keeps the adapters, and knows them by their content.",
            )
            for call in ("add_lora", "remove_lora", "pin_lora", "list_loras")
        ),
        Patch(
            Way.REPLACE,
            "vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys",
            "versions.lora:hash_keys",
            "The prefix cache must go by an adapter's content, since a name can stand for other "
            "weights later.",
        ),
        Patch(
            Way.REPLACE,
            f"{_LLM_ENGINE}._register_lora",
            "versions.lora:accept_any_id",
            "vLLM would refuse an id that has stood for other files. Our caches go by the weights.",
            since="0.35",
        ),
        # The hooks for the patches below
        Patch(
            Way.PRECEDE,
            "vllm.v1.engine.input_processor:InputProcessor.__init__",
            "versions.engine_patches:start_front_end",
            "vLLM has no hook in which a front end could export our metrics and patch the routes "
            "of LoRA.",
        ),
        Patch(
            Way.PRECEDE,
            f"{_ASYNC_LLM}.__init__",
            "versions.engine_patches:start_async_engine",
            "Only a process that may serve HTTP should pay for importing the routes.",
        ),
    ],
    When.ASYNC_ENGINE_STARTS: [
        Patch(
            Way.WRAP,
            "vllm.entrypoints.serve.utils.server_utils:AuthenticationMiddleware.__call__",
            "versions.server.access:authenticate",
            "vLLM guards only the paths that begin with one of a few prefixes.",
            before="0.30",
        ),
        Patch(
            Way.WRAP,
            "vllm.entrypoints.serve.middleware.authenticate:AuthenticationMiddleware.__call__",
            "versions.server.access:authenticate",
            "vLLM guards only the paths that begin with one of a few prefixes.",
            since="0.30",
        ),
        Patch(
            Way.PRECEDE,
            [
                "vllm.v1.engine.core_client:AsyncMPClient.add_request_async",
                "vllm.v1.engine.core_client:DPAsyncMPClient.add_request_async",
            ],
            "versions.server.access:salt_with_tenant",
            "Two API keys must share no cached prefix.",
        ),
        Patch(
            Way.WRAP,
            "prometheus_client.multiprocess:MultiProcessCollector.collect",
            "metrics:collect_with_ours",
            "With several API servers, /metrics would lack our counters.",
        ),
        Patch(
            Way.WRAP,
            "uvicorn:Server.startup",
            "versions.server.lifecycle:start_with_watch",
            "The watch of the engine's health and the count of open calls need the running server.",
        ),
        Patch(
            Way.WRAP,
            "uvicorn:Server.shutdown",
            "versions.server.lifecycle:stop_with_status",
            "After its engine's death, vLLM's server would return just as it does after a signal.",
        ),
        Patch(
            Way.WRAP,
            "uvicorn:Server.capture_signals",
            "versions.server.lifecycle:leave_signals_to_vllm",
            "On a signal uvicorn would stop answering at once, so new calls would hang during a "
            "drain.",
            before="0.27",
        ),
        Patch(
            Way.WRAP,
            [f"{_MESSAGES}.create_messages", f"{_MESSAGES}.count_tokens"],
            "versions.server.messages:answer_with_status",
            "vLLM would answer every exception with a 500, which clients send again.",
            before="0.35",
        ),
        Patch(
            Way.WRAP,
            f"{_MESSAGES}.message_stream_converter",
            "versions.server.messages:convert_stream",
            "vLLM would read the chat stream's error as a chunk, and report that it is a bad one.",
            before="0.35",
        ),
        Patch(
            Way.PRECEDE,
            f"{_RESPONSES}._generate_with_builtin_tools",
            "versions.server.responses:check_before_stream",
            "The route calls the engine only once its stream has begun.",
        ),
        Patch(
            Way.WRAP,
            f"{_RESPONSES}._convert_generation_error_to_streaming_response",
            "versions.server.responses:pass_error_on",
            "vLLM would make a chat stream's error of it, which is no event of this API.",
        ),
        Patch(
            Way.WRAP,
            f"{_RESPONSES}.responses_stream_generator",
            "versions.server.responses:stream_with_error_event",
            "Any exception would tear the connection.",
        ),
        Patch(
            Way.WRAP,
            f"{_RESPONSES}.responses_background_stream_generator",
            "versions.server.responses:replay_until_error",
            "The reader of a response that runs in the background would wait for more after an "
            "error.",
        ),
    ],
    When.LORA_IS_ENABLED: [
        Patch(
            Way.WRAP,
            "vllm.entrypoints.openai.models.serving:OpenAIServingModels.load_lora_adapter",
            "versions.lora:load_route",
            "vLLM answers any failed load with a 500.",
        ),
        Patch(
            Way.WRAP,
            "vllm.entrypoints.openai.models.serving:OpenAIServingModels.unload_lora_adapter",
            "versions.lora:unload_route",
            "vLLM forgets the name, but does not tell the engine.",
        ),
    ],
    When.POOLING_IS_SERVED: [
        Patch(
            Way.PRECEDE,
            "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
            "versions.pooling:fail_with_causes",
            "An input that fails would end the front end, and a result of NaN would get a 200.",
        ),
        Patch(
            Way.WRAP,
            f"{_ASYNC_LLM}.encode",
            "versions.pooling:encode_or_raise_cause",
            "The server would drop the cause of an input that has failed.",
        ),
        Patch(
            Way.PRECEDE,
            "vllm.entrypoints.pooling.offline:PoolingOfflineMixin.encode",
            "versions.pooling:check_offline_call",
            "vLLM drops a prompt's token types, and does not name a task that is not served.",
        ),
    ],
    When.QUANTIZATION_IS_CHOSEN: [
        Patch(
            Way.WRAP,
            "vllm.model_executor.model_loader.weight_utils:get_quant_config",
            "layers.four_bit_formats:read_four_bit",
            "vLLM's classes for AWQ, GPTQ and MXFP4 demand a GPU's kernels.",
        ),
        Patch(
            Way.WRAP,
            "vllm.model_executor.model_loader.weight_utils:get_quant_config",
            "layers.fp8_formats:read_or_convert",
            "For an unquantized checkpoint, vLLM passes over the class that is registered for "
            '"fp8".',
            since="0.30",
        ),
    ],
    When.MODEL_LOADS: [
        Patch(
            Way.REPLACE,
            "vllm.model_executor.layers.mla:MLAAttention",
            "layers.latent:LatentAttention",
            "We serve MLA as ordinary attention over the latents, and vLLM's class needs a GPU's "
            "backend.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.model_executor.layers.attention.chunked_local_attention:"
            "create_chunked_local_attention_backend",
            "versions.attention_kinds:same_backend",
            "It wraps the backend to rewrite each step's metadata, which our layers do not read.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.model_executor.layers.attention.encoder_only_attention:"
            "create_encoder_only_attention_backend",
            "layers.encoder:encoder_backend",
            "An encoder's attention is a layer of its own kind, and not one with other metadata.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.model_executor.layers.minimax_rms_norm:MiniMaxText01RMSNormTP.forward_qkv",
            "layers.minimax:split_and_norm",
            "On several ranks it is a custom operator around an all-reduce, which a card's "
            "compiler cannot take.",
        ),
    ],
    When.HYBRID_LOADS: [
        Patch(
            Way.REPLACE,
            "vllm.model_executor.models.qwen3_next:QwenGatedDeltaNetAttention",
            "layers.gated_delta:GatedDeltaNet",
            "vLLM's class runs a GPU's kernels, over state that its own runner keeps.",
        ),
        Patch(
            Way.REPLACE,
            "vllm.model_executor.models.granitemoehybrid:MambaMixer2",
            "layers.mamba:Mamba2",
            "vLLM's class runs a GPU's kernels, and cannot divide FP8 scales among tensor ranks.",
        ),
    ],
    When.MISTRALS_IMAGE_CODE_LOADS: [
        Patch(
            Way.REPLACE,
            "vllm.model_executor.models.mistral3:Mistral3HFEncoderInfo.get_patch_grid_size",
            "versions.multimodal:mistrals_token_grid",
            "vLLM rounds an image down to whole tokens and the processor rounds it up, so its "
            "embeddings would not fit its tokens.",
            since="0.30",
            before="0.36",
        ),
    ],
    When.TRANSFORMERS_CODE_LOADS: [
        Patch(
            Way.REPLACE,
            "vllm.model_executor.models.transformers.base:Base._decorate_for_torch_compile",
            "versions.models:leave_class_alone",
            "vLLM would change transformers' class for its own compiler, and transformers could "
            "then no longer run that class in this process.",
        ),
    ],
    When.ON_ONE_OBJECT: [
        # The configuration
        Patch(
            Way.EDIT,
            ["model._REGISTERED_MODEL_CLASS_OVERRIDES", "utils._MODEL_ARCH_BY_HASH"],
            "versions.multimodal",
            "vLLM remembers a checkpoint's class, which depends on whether its images are served.",
        ),
        Patch(
            Way.REPLACE,
            "EngineArgs.limit_mm_per_prompt",
            "versions.multimodal",
            "vLLM would build a tower for audio, and size the encoder's cache for a video.",
        ),
        Patch(
            Way.REPLACE,
            ["EngineArgs.enable_prefix_caching", "EngineArgs.mamba_cache_mode"],
            "versions.hybrids",
            "A hybrid's prefix caching would be off, and Granite's would keep every block's state.",
            before="0.30",
        ),
        Patch(
            Way.REPLACE,
            ["CompilationConfig.mode", "CompilationConfig.cudagraph_mode"],
            "platform",
            "Our runner has its own graphs.",
        ),
        Patch(
            Way.REPLACE,
            "KVTransferConfig.kv_load_failure_policy",
            "translation.pool",
            "vLLM's default fails the request, and any entry may be evicted just before its load.",
        ),
        Patch(
            Way.REPLACE,
            "CacheConfig.kv_cache_layout",
            "versions.cache_specs",
            "vLLM settles the layout only after it has asked for the specs.",
            since="0.30",
        ),
        Patch(
            Way.REPLACE,
            "CacheConfig.sliding_window",
            "versions.restating",
            "vLLM gives the window to every layer if all have one type, even full attention.",
            before="0.30",
        ),
        Patch(
            Way.REPLACE,
            "CacheConfig.kv_sharing_fast_prefill",
            "versions.gemma4",
            "With it Gemma 4 writes buffers through views, and skips tokens only in vLLM's runner.",
        ),
        Patch(
            Way.REPLACE,
            "CacheConfig.num_gpu_blocks",
            "worker",
            "A worker's copy of the configuration must learn how many blocks the engine has "
            "chosen.",
        ),
        Patch(
            Way.REPLACE,
            "CacheConfig.num_gpu_blocks",
            "versions.block_manager",
            "The benchmark of served traffic has a scheduler, but no engine to size its cache.",
        ),
        Patch(
            Way.REPLACE,
            "LoadConfig.model_loader_extra_config",
            "versions.dry_start",
            "The loader of a dry start reads no checkpoint, and takes no options.",
        ),
        Patch(
            Way.WRAP,
            "ArgumentParser.error",
            "versions.pool_arguments",
            "argparse quotes a flag that it cannot read, and a pool's URL may be in it.",
        ),
        Patch(
            Way.EDIT,
            "wrapper.TorchProfilerActivityMap",
            "versions.profiler",
            "vLLM's profiler knows the activities of a CPU and a GPU, but not those of a Gaudi.",
        ),
        # The scheduler and its requests
        Patch(
            Way.REPLACE,
            "Scheduler.lora_config",
            "versions.adapter_limit",
            "This turns off vLLM's count of the running adapters, which goes by their ids.",
        ),
        Patch(
            Way.REPLACE,
            ["Scheduler.dynamic_sd_lookup", "Scheduler.num_lookahead_tokens"],
            "versions.drafts",
            "vLLM's number of drafts follows from the batch's size alone.",
        ),
        Patch(
            Way.ADD,
            "SchedulerOutput.unsettled_drafts",
            "versions.drafts",
            "A worker cannot tell whether a request's position still counts rejected drafts.",
        ),
        Patch(
            Way.REPLACE,
            "LlamaModel.aux_hidden_state_layers",
            "layers.model",
            "Our classes for whole models lack vLLM's method for setting them.",
        ),
        Patch(
            Way.REPLACE,
            "Scheduler.defer_block_free",
            "versions.pool",
            "vLLM keeps a freed block from a load until the steps in flight have ended, which "
            "also makes a reset fail. Our loads reach the cache in the order of the steps.",
        ),
        Patch(
            Way.REPLACE,
            "Scheduler.defer_async_loads",
            "versions.pool",
            "Our loads reach the cache in the order of the steps, so none needs to wait.",
            since="0.35",
        ),
        Patch(
            Way.REPLACE,
            "Scheduler.has_mamba_layers",
            "versions.pool",
            "With a connector, vLLM counts cached K and V as a hit though their recurrent state is "
            "gone. It expects the connector to supply that, which the pool may not hold.",
            before="0.30",
        ),
        Patch(
            Way.REPLACE,
            "Request.shared_prefix_boundary",
            "versions.pool",
            "vLLM computes a recurrent state only at the end of a chunk, and does not know where "
            "the pool lacks one.",
        ),
        Patch(
            Way.REPLACE,
            "Scheduler.kv_holding_waiting",
            "versions.queues_0_35",
            "vLLM stops at the first request with blocks that does not fit, and only the oldest "
            "load is sure to.",
            since="0.35",
        ),
        Patch(
            Way.REPLACE,
            ["KVConnectorOutput.finished_recving", "KVConnectorOutput.invalid_block_ids"],
            "versions.pool",
            "vLLM's own count of the ranks' reports goes by request, and so cannot cancel a load.",
        ),
        Patch(
            Way.REPLACE,
            "KVConnectorOutput.kv_connector_worker_meta",
            "versions.steps",
            "Our worker reports to the pool's scheduler without vLLM's model runner.",
        ),
        Patch(
            Way.REPLACE,
            "Request.next_decode_eligible_step",
            "versions.sessions",
            "A step past a stop token would join a session's next input.",
        ),
        Patch(
            Way.REPLACE,
            "Request.num_preemptions",
            "versions.queues_0_26",
            "The workers have to get a session's next input as a new request.",
            before="0.35",
        ),
        Patch(
            Way.REPLACE,
            "SamplingParams._stop_token_ids_set",
            "versions.request_errors",
            "vLLM makes this set before it adds the model's other EOS ids, and makes it again "
            "only for a request that goes to another process.",
            since="0.35",
        ),
        # Pooling models
        Patch(
            Way.REPLACE,
            "BertModel.embeddings",
            "layers.encoder",
            "It changes its input in place, and counts RoBERTa's positions across pad tokens.",
        ),
        Patch(
            Way.REPLACE,
            "Scheduler.num_sampled_tokens_per_step",
            "versions.scheduler",
            "vLLM keeps room for a sampled token, so an input of --max-model-len tokens that comes "
            "in chunks would never end.",
        ),
        # The server and its processes
        Patch(
            Way.REPLACE,
            "GenerationError.status_code",
            "versions.request_errors",
            "vLLM's status is always 500, and a server that shuts down must answer 503.",
        ),
        Patch(
            Way.ADD,
            "AsyncLLM.drain",
            "versions.server.draining",
            "It records how far this engine's shutdown is.",
        ),
        Patch(
            Way.REPLACE,
            "BackgroundResources.engine_dead",
            "versions.server.health",
            "vLLM tells one of several API servers nothing of an engine that was killed.",
        ),
        Patch(
            Way.REPLACE,
            "Router.middleware_stack",
            "versions.server.lifecycle",
            "A drain counts and refuses calls within all middleware, so that a 503 gets its CORS "
            "headers and is counted.",
        ),
        Patch(
            Way.REPLACE,
            "uvicorn.Config.timeout_graceful_shutdown",
            "versions.server.lifecycle",
            "uvicorn would wait for ever for a client that does not read.",
        ),
        Patch(
            Way.ADD,
            "WorkerWrapperBase.run_watched_call",
            "versions.rank_failures",
            "It runs each call on a worker, and notes whether that raises.",
        ),
        Patch(
            Way.WRAP,
            "MessageQueue.dequeue",
            "versions.rank_failures",
            "A worker that has raised must end before it takes the next call.",
        ),
        # A model's loader and modules
        Patch(
            Way.REPLACE,
            "VllmConfig.with_hf_config",
            "layers.image_model",
            "vLLM would derive a configuration, with a new quantization, for a text model that it "
            "does not build.",
        ),
        Patch(
            Way.WRAP,
            "BaseModelLoader.load_weights",
            "layers.loading",
            "vLLM's check for missing weights passes over linear layers, embeddings and experts.",
        ),
        Patch(
            Way.REPLACE,
            "DefaultModelLoader.enable_weights_track",
            "layers.loading",
            "Our check for missing weights takes the place of vLLM's.",
        ),
        Patch(
            Way.REPLACE,
            "Module.load_weights",
            "layers.head_loading",
            "A draft head's checkpoint may lack the tables that it shares with the model.",
        ),
        Patch(
            Way.REPLACE,
            "Module.load_weights",
            "layers.tied_head",
            "vLLM drops a tied LM head, even one that differs from the embedding.",
        ),
        Patch(
            Way.REPLACE,
            ["GraniteMoeHybridForCausalLM.load_weights", "PPMissingLayer.forward"],
            "versions.granite",
            "vLLM would load and run the layers of other stages, and each tensor rank needs its "
            "copy of Mamba's one group.",
        ),
        Patch(
            Way.REPLACE,
            "GraniteMoeHybridModel.get_expert_mapping",
            "versions.granite",
            "vLLM looks for the parameters of experts that come one by one, as FP8 ones do, under "
            "names that they no longer have.",
            before="0.30",
        ),
        Patch(
            Way.REPLACE,
            "LagunaForCausalLM.load_weights",
            "versions.mends",
            "vLLM's loader passes over Laguna's router bias in silence.",
        ),
        Patch(
            Way.REPLACE,
            "Gemma4SelfDecoderLayers.get_per_layer_inputs",
            "versions.gemma4",
            "It calls torch.where on integers, which a card is reported to compile wrongly.",
        ),
        Patch(
            Way.REPLACE,
            "Gemma4ForCausalLM.load_weights",
            "versions.gemma4",
            "vLLM has K and V weights in layers that read another's cache, and transformers none.",
            before="0.30",
        ),
        Patch(
            Way.REPLACE,
            "RMSNorm.variance_epsilon",
            "versions.mends",
            "The publishers' code fixes the epsilon of the latents' norms, whatever "
            "`rms_norm_eps` says.",
        ),
        Patch(
            Way.REPLACE,
            "RotaryEmbedding.is_neox_style",
            "versions.mends",
            "vLLM ignores `rope_interleave`.",
        ),
        Patch(
            Way.EDIT,
            "rotary_embedding._ROPE_DICT",
            "versions.models",
            "vLLM shares rotary embeddings between the models of a process, though some, like "
            "ERNIE, change theirs.",
        ),
        Patch(
            Way.REPLACE,
            "Fp8Config.is_checkpoint_fp8_serialized",
            "layers.fp8_formats",
            "It is false for a checkpoint that we convert, and the newest constructor refuses "
            "that.",
            since="0.30",
        ),
        Patch(
            Way.REPLACE,
            "LogitsProcessor.soft_cap",
            "layers.transformers_code",
            "vLLM's LM head replaces that of transformers, and leaves out its softcap.",
        ),
        Patch(
            Way.REPLACE,
            "Attention.forward",
            "versions.patches",
            "vLLM's finds its layer by name, so its graph could serve no other layer. It also "
            "writes an `empty`, which a lazy graph would keep.",
        ),
        Patch(
            Way.REPLACE,
            ["LinearBase.quant_method", "UnquantizedEmbeddingMethod.apply"],
            "layers.cpu_layers",
            "The CPU multiplies faster by a packed weight.",
        ),
        Patch(
            Way.REPLACE,
            ["RMSNorm.forward", "RotaryEmbedding.forward", "SiluAndMul.forward"],
            "layers.cpu_layers",
            "On the CPU each is one compiled loop in place of several operators.",
        ),
        Patch(
            Way.REPLACE,
            "LinearBase.quant_method",
            "lora.linears",
            "Our LoRA adds its product to the layer's, in static shapes.",
        ),
        Patch(
            Way.REPLACE,
            [
                "RowParallelLinear.reduce_results",
                "DecoderLayer.input_layernorm",
                "DecoderLayer.post_attention_layernorm",
                "Model.norm",
            ],
            "layers.all_reduce",
            "Each all-reduce moves into the norm that follows it.",
        ),
    ],
    When.FOR_A_WHILE: [
        Patch(
            Way.REPLACE,
            [
                "models.init_vllm_registered_model",
                "mllama4.initialize_model",
                "idefics3.LlamaModel",
                "qwen3_vl.Qwen3LLMForCausalLM",
                "qwen3_vl_moe.Qwen3MoeLLMForCausalLM",
                "qwen3_5.Qwen3_5ForCausalLM",
                "qwen3_5.Qwen3_5MoeForCausalLM",
            ],
            "layers.image_model",
            "Of vLLM's multimodal class we want only the towers, and not a second text model.",
        ),
        Patch(
            Way.REPLACE,
            ["RotaryEmbeddingBase.__init__", "Phi3LongRoPEScaledRotaryEmbedding.__init__"],
            "layers.rotary_tables",
            "A card gets the sines and cosines of long contexts wrong, so the host builds the "
            "tables.",
        ),
        Patch(
            Way.REPLACE,
            "Module.load_weights",
            "layers.checkpoint_formats",
            "vLLM's loaders do not know every layout of quantized weights and scales.",
        ),
        # A dry start, as for `hpu-attn plan`
        Patch(
            Way.REPLACE,
            "FlexibleArgumentParser.error",
            "versions.dry_start",
            "A bad flag must raise an InputError, and not end the process.",
        ),
        Patch(
            Way.REPLACE,
            ["GroupCoordinator.__init__", "parallel_state._node_count"],
            "versions.dry_start",
            "Both would wait for ranks that do not exist.",
        ),
        Patch(
            Way.REPLACE,
            "Platform.device_type",
            "versions.dry_start",
            "The model is built on the meta device.",
        ),
        Patch(
            Way.EDIT,
            "custom_op.op_registry_oot",
            "versions.dry_start",
            "An engine on the CPU may follow in this process, and it must not get a Gaudi's "
            "layers.",
        ),
        Patch(
            Way.REPLACE,
            "CacheConfig.kv_cache_memory_bytes",
            "probes.dry_run",
            "A cache of a given size must also leave room for the largest step.",
        ),
    ],
    When.IN_A_SUBCLASS: [
        Patch(
            Way.OVERRIDE,
            "Scheduler._try_schedule_encoder_inputs",
            "versions.scheduler",
            "Gemma's image tokens see each other. Even with `disable_chunked_mm_input`, vLLM ends "
            "a chunk within an image that it has encoded before, or in which the chunk starts.",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._preempt_request",
            "versions.scheduler",
            "With priorities, vLLM can preempt a request in the step that cached its blocks, and "
            "they are then never filled.",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._handle_stopped_request",
            "versions.failures",
            "A request whose grammar has refused a token would end without a cause.",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._handle_stopped_request",
            "versions.queues_0_26",
            "vLLM may take a session that stops while it is preempted out of both queues.",
            before="0.35",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._update_after_schedule",
            "versions.drafts",
            "Only up to here do a request's placeholders tell its drafts in flight.",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._update_request_as_session",
            "versions.scheduler",
            "A session of a hybrid model has to go on from a checkpoint of its recurrent states.",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._update_request_as_session",
            "versions.queues_0_26",
            "A session's new input must replace its last sampled token, and must be checked.",
            before="0.35",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._update_request_as_session",
            "versions.queues_0_35",
            "vLLM would drop an input that does not fit, and answer it with no tokens.",
            since="0.35",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._update_requests_with_invalid_blocks",
            "versions.queues_0_26",
            "vLLM would go on from the first block that failed to load, though its window was "
            "not loaded.",
            before="0.35",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._handle_invalid_blocks",
            "versions.queues_0_35",
            "vLLM would go on from the first block that failed to load, though its window was "
            "not loaded.",
            since="0.35",
        ),
        Patch(
            Way.OVERRIDE,
            [
                "Scheduler._select_waiting_queue_for_scheduling",
                "Scheduler._is_blocked_waiting_status",
                "Scheduler._try_promote_blocked_waiting_request",
            ],
            "versions.queues_0_26",
            "A request must wait while its adapter has no slot, and one that holds loaded blocks "
            "goes first if nothing runs.",
            before="0.35",
        ),
        Patch(
            Way.OVERRIDE,
            "Scheduler._handle_blocked_waiting_request",
            "versions.queues_0_35",
            "A request must wait while its adapter has no slot.",
            since="0.35",
        ),
        Patch(
            Way.OVERRIDE,
            "Executor._init_executor",
            "versions.dry_start",
            "The workers of a dry start are there already.",
        ),
    ],
}
