"""From a plan to a bundle: quantise, autotune, emit, verify, publish and cache."""
