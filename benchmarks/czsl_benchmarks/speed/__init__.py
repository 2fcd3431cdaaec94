"""Speed: latency, throughput and memory, and comparisons with baselines."""
