# Every key of this version. The devices and their figures are made up.
version: 1
x-board: &board {peak_flops: 40 GFLOP/s, bandwidth: 8 GB/s, memory: 2 GiB, threads: 1}
hosts:
  far: {address: "board.invalid:7101"}
pools:
  soc: {memory: 8 GiB, bandwidth: 50 GB/s, power: 20 W}
devices:
  board: {<<: *board, kind: cpu, backend: onnx, runs_on: CPU, condition: {load: 0.5}}
  pi: {preset: raspberry-pi-5, host: far, arch: aarch64, processor: Cortex-A76,
       sensor: /sys/class/thermal/thermal_zone0/temp}
  npu:
    pool: soc
    peak_flops: {fp16: 2 TFLOP/s, int8: 4 TOPS}
    static_shapes: true
    chunk: 16
    lacks: [embedding]
    tdp: 5 W
    idle_power: 0.1 W
    temperature: 45 °C
    max_temperature: 95 °C
    ambient: 30 °C
    thermal_resistance: 2 °C/W
    time_constant: 30 s
links:
  - {between: [board, far], bandwidth: 1 Gbit/s, latency: 0.3 ms}
workload:
  {prompt_tokens: 16, new_tokens: 8, max_context: 64, concurrency: 1, inputs: ["x=float32[1,8]"],
   weights: fp32, cache: fp32, activations: fp32}
limits: {latency: 2 s, first_token: 1 s, per_token: 0.1 s, energy: 100 J, power: 90 W, kl: 0.5}
objective: {energy: 0.5, latency: 0.3, utilization: 0.2}
survive_failures: 0

calibration:  # written by `qplan calibrate`
  version: 1
  entries:
    - device: "board"
      backend: "onnx"
      weights: "fp32"
      engine: "onnx 1.32.0, qplan 0.1.0"
      hardware: "ab5816c3eae5"
      processor: "Intel(R) Xeon(R) Processor, 2 CPUs"
      cpus: 2
      condition: {load: 2.0, memory_used: 0.06}
      prefill: {flops: 19.68 GFLOP/s, bandwidth: 2.412 GB/s, operator: 1.7 us, stage: 40.7 us, attention_cost: 0.613, cache_cost: 2.838, activation_cost: 0.936, unhidden: 0.136, margin: 1.427, gate: {crowding: 0.478, bias: -1.72, slope: 21.173, doubt: 6.825}}
      decode: {flops: 24.72 GFLOP/s, bandwidth: 4.82 GB/s, operator: 1.23 us, stage: 25.9 us, attention_cost: 0.607, cache_cost: 4.966, activation_cost: 2.077, unhidden: 0.194, margin: 2.859, gate: {crowding: 0.686, bias: -1.815, slope: 20.124, doubt: 5.799}}
      forward: {flops: 93.24 GFLOP/s, bandwidth: 12.47 GB/s, operator: 5.94 us, stage: 73.4 us, attention_cost: 0.973, cache_cost: 1.0, activation_cost: 0.691, unhidden: 0.278, margin: 2.265, gate: {crowding: 0.0, bias: -1.999, slope: 20.002, doubt: 1.46}}
      convolution: {flops: 72.64 GFLOP/s, bandwidth: 8.521 GB/s, operator: 1.74 us, stage: 37.3 us, attention_cost: 1.0, cache_cost: 1.0, activation_cost: 0.857, unhidden: 0.29, margin: 1.683, gate: {crowding: 0.924, bias: -2.142, slope: 18.273, doubt: 1.62}}
      meter: "power1_input"
      power: {idle: 6.932 W, floor: 6.978 W, full: 7.052 W}
  links:
    - hosts: ["far"]
      addresses: ["board.invalid:7101"]
      bandwidth: "0.1 GB/s"
      latency: "400 us"
