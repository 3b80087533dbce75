format_version: 1
name: cpu
memory_gb: {value: null, basis: estimated, source: Read from the host at run time}
bandwidth_gb_s: {value: 22, basis: measured, source: One thread of an AMD EPYC with AVX2}
fp8_max: {value: 448, basis: published, source: torch.finfo of float8_e4m3fn}
block_size: {value: 32, basis: estimated, source: Short sequences leave less of a block unused}
decode_graphs: {value: 4, basis: estimated, source: Capture is slow and replay gains little}
prompt_graphs: {value: 3, basis: estimated, source: Capture is slow and replay gains little}
seconds_per_graph: {value: 10, basis: estimated, source: Tracing SmolLM2-135M}
gathered_block_cost: {value: 1.3, basis: estimated, source: A gather copies K and V once more}
sliced_block_cost: {value: 1.0, basis: estimated, source: The unit of the gathered cost}
hysteresis: {value: 0.03, basis: estimated, source: About the noise between runs}
