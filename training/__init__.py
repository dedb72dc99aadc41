"""What surrounds the training loop: checkpoints, resuming, starting weights and validation."""
