format_version: 3
name: gaudi2
memory_gb:
  value: 96
  basis: published
  source: Intel's specification of the HL-225 board
bandwidth_gb_s:
  value: 2060
  basis: published
  source: A trace in JChen-318/gaudi2-single-card-vllm, docs/OPTIMIZATION.md, reads 28.75 GiB of
    weights in 15.0 ms. Intel specifies 2450
fp8_max:
  value: 240
  basis: published
  source: Gaudi 2's e4m3 keeps its top exponent for Inf and NaN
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
  source: In the trace of JChen-318/gaudi2-single-card-vllm, gathered attention adds 13.0 ms to a
    step, and its products take 10.7. In thediymaker/gaudi-cookbook's Llama 4 Scout recipe,
    contiguous is 6-11% ahead for one stream, and level or behind from four
sliced_block_cost:
  value: 1.0
  basis: estimated
  source: The unit in which the gathered cost is given
hysteresis:
  value: 0.03
  basis: estimated
  source: Below the smallest published gap between the paths
matrix_tflops:
  value: 432
  basis: published
  source: Intel's specification for bfloat16
fp8_tflops:
  value: 865
  basis: published
  source: Intel's specification for FP8
attention_tflops:
  value: 59
  basis: estimated
  source: Fitted to vllm-gaudi's times to the first token in thediymaker/gaudi-cookbook; see
    docs/sizing.md
tile_tokens:
  value: 256
  basis: published
  source: The matrix engine's geometry in Habana's graph compiler
launch_us:
  value: 74
  basis: published
  source: A trace in thediymaker/gaudi-cookbook, docs/results/moe-decode-step.md, in lazy mode
collective_us:
  value: 41
  basis: published
  source: An all-reduce alone on two cards in thediymaker/gaudi-cookbook,
    docs/kernels/what-did-not-work.md
link_gb_s:
  value: 37.5
  basis: published
  source: In Intel's server of eight cards, every two are joined by three ports of 100 Gb/s
experts_us:
  value: 73
  basis: estimated
  source: Fitted to vllm-gaudi's decode steps in thediymaker/gaudi-cookbook; see docs/sizing.md
fp8_experts_us:
  value: 279
  basis: published
  source: Habana's operator with no expert chosen, in thediymaker/gaudi-cookbook,
    docs/kernels/what-did-not-work.md
expert_passes:
  value: 3.3
  basis: estimated
  source: Fitted to vllm-gaudi's times to the first token in thediymaker/gaudi-cookbook; see
    docs/sizing.md
