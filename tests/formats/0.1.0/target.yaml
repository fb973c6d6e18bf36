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
