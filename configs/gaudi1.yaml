format_version: 3
name: gaudi1
memory_gb:
  value: 32
  basis: published
  source: Intel's specification of the HL-205 board
bandwidth_gb_s:
  value: 1000
  basis: published
  source: Intel's specification of the HL-205 board
fp8_max:
  value: null
  basis: published
  source: First-generation Gaudi has no FP8 type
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
  value: 1.2
  basis: estimated
  source: No comparison is published for this generation; Gaudi 2's figure is used
sliced_block_cost:
  value: 1.0
  basis: estimated
  source: The unit in which the gathered cost is given
hysteresis:
  value: 0.03
  basis: estimated
  source: Below the smallest published gap between the paths
matrix_tflops:
  value: 100
  basis: estimated
  source: About a quarter of Gaudi 2's, since Intel specifies none
fp8_tflops:
  value: null
  basis: published
  source: First-generation Gaudi has no FP8 type
attention_tflops:
  value: 20
  basis: estimated
  source: Gaudi 2's figure for 8 vector cores in place of 24, since their softmax sets the pace
tile_tokens:
  value: 256
  basis: estimated
  source: Gaudi 2's figure, since none is published for this generation
launch_us:
  value: 74
  basis: estimated
  source: Gaudi 2's figure, since most of it is the host's time
collective_us:
  value: 41
  basis: estimated
  source: Gaudi 2's figure, since most of it is the host's time
link_gb_s:
  value: 12.5
  basis: estimated
  source: One port of 100 Gb/s between every two cards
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
