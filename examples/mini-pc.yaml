# An Intel N100 whose CPU and iGPU work on successive requests.
devices:
  cpu: {preset: intel-n100}
  igpu: {preset: intel-n100}
objective: throughput
