"""Speed: latency, throughput and memory, beside baselines."""
