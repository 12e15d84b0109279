"""What the benchmarks share: timers, models with random weights, inputs and tables."""
