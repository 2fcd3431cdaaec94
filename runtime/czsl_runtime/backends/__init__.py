"""One file for each way of running a bundle."""
