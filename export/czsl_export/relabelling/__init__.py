"""The `relabel` command: gives a bundle another label set, and calibrates it again."""
