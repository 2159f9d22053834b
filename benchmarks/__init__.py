"""Speed and memory, beside the baselines. `make benchmark` runs them and writes the tables."""
