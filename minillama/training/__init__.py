"""Training: the loop, optimizers, initialisation, checkpoints and the run directory."""
