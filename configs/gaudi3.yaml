format_version: 3
name: gaudi3
memory_gb:
  value: 128
  basis: published
  source: Intel's specification of the HL-325L board
bandwidth_gb_s:
  value: 3700
  basis: published
  source: Intel's specification of the HL-325L board
fp8_max:
  value: 448
  basis: published
  source: Gaudi 3's e4m3 has the range of torch.float8_e4m3fn
block_size:
  value: 128
  basis: published
  source: vllm-gaudi's default, which it recommends for the matrix engine
decode_graphs:
  value: 64
  basis: estimated
  source: Fewer than vllm-gaudi's defaults, for a quicker start; see hpu-attn buckets
prompt_graphs:
  value: 66
  basis: estimated
  source: Fewer than vllm-gaudi's defaults, for a quicker start; see hpu-attn buckets
seconds_per_graph:
  value: 5
  basis: estimated
  source: Users of vllm-gaudi report 0.7 to 14 s a bucket, depending on the model
gathered_block_cost:
  value: 1.3
  basis: estimated
  source: From throughput in vLLM's "Support Contiguous Cache Fetch", where contiguous
    gains 9-22%, taking attention to be about half of a step
sliced_block_cost:
  value: 1.0
  basis: estimated
  source: The unit in which the gathered cost is given
hysteresis:
  value: 0.03
  basis: estimated
  source: Below the smallest published gap between the paths
matrix_tflops:
  value: 1678
  basis: published
  source: Intel's specification for bfloat16
fp8_tflops:
  value: 1678
  basis: published
  source: Intel's specification for FP8
attention_tflops:
  value: 157
  basis: estimated
  source: Gaudi 2's figure for 64 vector cores in place of 24, since their softmax sets the pace
tile_tokens:
  value: 256
  basis: published
  source: The matrix engine's geometry in Habana's graph compiler
launch_us:
  value: 74
  basis: estimated
  source: Gaudi 2's figure, since most of it is the host's time
collective_us:
  value: 41
  basis: estimated
  source: Gaudi 2's figure, since most of it is the host's time
link_gb_s:
  value: 75
  basis: published
  source: In Intel's server of eight cards, every two are joined by three ports of 200 Gb/s
experts_us:
  value: 73
  basis: estimated
  source: Gaudi 2's figure, since none is published for this generation
fp8_experts_us:
  value: 279
  basis: estimated
  source: Gaudi 2's figure, since none is published for this generation
expert_passes:
  value: 3.3
  basis: estimated
  source: Gaudi 2's figure, since none is published for this generation
