"""The training run: its key, batches, loop, optimizer and checkpoints."""
