"""The machine that a measurement runs on."""
