"""The training loop, with its features, losses, checkpoints and distributed processes.

A call of `czsl_train.train` goes through three modules:

1. `main` loads the data and builds the model. For a student, `distillation` does that instead.
2. `fit` loops over the epochs, keeps the best one, and writes a checkpoint after each.
3. `trainer` runs the optimiser steps of one epoch, and the validation that follows it.
"""
