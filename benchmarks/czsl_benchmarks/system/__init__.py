"""The machine that a measurement runs on: its hardware, its libraries, and which backends work."""
