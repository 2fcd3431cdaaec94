"""The `optimize` and `pick` commands: generate cheaper candidates, measure them, and select the fastest."""
