# A small board, by its data sheet. docs/targets.md lists every key.
devices:
  board:
    kind: cpu
    backend: onnx
    threads: 2
    peak_flops: 38 GFLOP/s
    bandwidth: 8 GB/s
    memory: 2 GiB
    tdp: 6 W
    idle_power: 2 W
    temperature: 55 °C
    max_temperature: 85 °C
workload:
  inputs: ["x=float32[1,3,96,96]"]
limits:
  latency: 20 ms
