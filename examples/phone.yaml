# A Pixel 8 Pro. No bundle runs on a phone: this is for `qplan plan`, to learn what would fit.
devices:
  cpu: {preset: pixel-8-pro, reserved_memory: 6 GiB}  # what Android might keep from an app
  gpu: {preset: pixel-8-pro}
  npu: {preset: pixel-8-pro}
workload: {prompt_tokens: 128, new_tokens: 64, max_context: 1024, weights: int4}
objective: energy
