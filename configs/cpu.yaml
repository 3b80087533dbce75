format_version: 3
name: cpu
memory_gb:
  value: null
  basis: estimated
  source: Read from the host at run time
bandwidth_gb_s:
  value: 36.5
  basis: measured
  source: hpu-attn calibrate on AMD EPYC, 2 threads, torch 2.13.0+cpu, float32 and bfloat16; one pass
    over 256 MiB
fp8_max:
  value: 448.0
  basis: published
  source: torch.finfo of float8_e4m3fn
block_size:
  value: 32
  basis: estimated
  source: Short sequences leave less of a block unused
decode_graphs:
  value: 4
  basis: estimated
  source: Capture is slow and replay gains little
prompt_graphs:
  value: 3
  basis: estimated
  source: Capture is slow and replay gains little
seconds_per_graph:
  value: 10.0
  basis: estimated
  source: Tracing SmolLM2-135M
gathered_block_cost:
  value: 1.195
  basis: measured
  source: hpu-attn calibrate on AMD EPYC, 2 threads, torch 2.13.0+cpu, float32 and bfloat16; the median
    of 12 shapes, from 1.06 to 1.54
sliced_block_cost:
  value: 1.0
  basis: measured
  source: The unit in which the gathered cost was measured
hysteresis:
  value: 0.03
  basis: estimated
  source: About the noise between runs
matrix_tflops:
  value: 0.52
  basis: measured
  source: hpu-attn calibrate on AMD EPYC, 2 threads, torch 2.13.0+cpu; 1024 rows by a matrix of 2048
    x 2048 in bfloat16
fp8_tflops:
  value: null
  basis: estimated
  source: A CPU widens FP8 before it multiplies
attention_tflops:
  value: 0.29
  basis: measured
  source: hpu-attn calibrate on AMD EPYC, 2 threads, torch 2.13.0+cpu; 256 queries after 2048
    tokens, at 32/8 heads in bfloat16, by the fused kernel
tile_tokens:
  value: 1
  basis: estimated
  source: A CPU's products take any number of rows
launch_us:
  value: 2.37
  basis: measured
  source: hpu-attn calibrate on AMD EPYC, 2 threads, torch 2.13.0+cpu; one of 64 queued calls of a
    product of 16 x 16
collective_us:
  value: 200
  basis: estimated
  source: Gloo between two processes of one host
link_gb_s:
  value: 2
  basis: estimated
  source: Gloo between two processes of one host
experts_us:
  value: 554.0
  basis: measured
  source: hpu-attn calibrate on AMD EPYC, 2 threads, torch 2.13.0+cpu; one token on 32 experts of
    256 x 128, top 4, beyond the time of their products
fp8_experts_us:
  value: 100
  basis: estimated
  source: Sorting the tokens by their experts
expert_passes:
  value: 0
  basis: estimated
  source: On a CPU an expert reads only the tokens that chose it
