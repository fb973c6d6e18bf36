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
      processor: "AMD EPYC, 2 CPUs"
      cpus: 2
      condition: {load: 4.04, memory_used: 0.26}
      prefill: {flops: 219 GFLOP/s, bandwidth: 14.74 GB/s, operator: 1.4 us, stage: 273 us, attention_cost: 0.806, cache_cost: 0.545, activation_cost: 2.676, unhidden: 0.278, margin: 0.916, gate: {crowding: 0.17, bias: -2.081, slope: 19.759, doubt: 10.0}}
      decode: {flops: 206.5 GFLOP/s, bandwidth: 17.38 GB/s, operator: 1.41 us, stage: 32.5 us, attention_cost: 0.801, cache_cost: 0.518, activation_cost: 5.466, unhidden: 0.294, margin: 0.256, gate: {crowding: 2.072, bias: -2.469, slope: 20.887, doubt: 10.0}}
      forward: {flops: 35.75 GFLOP/s, bandwidth: 5.499 GB/s, operator: 2.82 us, stage: 62 us, attention_cost: 0.99, cache_cost: 1.0, activation_cost: 1.014, unhidden: 0.301, margin: 0.587, gate: {crowding: 0.729, bias: -2.632, slope: 17.435, doubt: 4.584}}
      convolution: {flops: 80.56 GFLOP/s, bandwidth: 8.869 GB/s, operator: 1.69 us, stage: 35.4 us, attention_cost: 1.0, cache_cost: 1.0, activation_cost: 0.834, unhidden: 0.288, margin: 2.019, gate: {crowding: 2.442, bias: -3.427, slope: 16.647, doubt: 5.22}}
      meter: "power1_input"
      power: {idle: 6.931 W, floor: 6.978 W, full: 7.035 W}
  links:
    - hosts: ["far"]
      addresses: ["board.invalid:7101"]
      bandwidth: "0.1 GB/s"
      latency: "400 us"
