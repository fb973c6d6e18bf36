# An Intel N100. With `--objective throughput`, its CPU and iGPU work on successive requests.
devices:
  cpu: {preset: intel-n100}
  igpu: {preset: intel-n100}
