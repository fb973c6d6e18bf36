"""A calibration's predictions against measurements. Raw timings are kept, so a new fit needs no new run."""
