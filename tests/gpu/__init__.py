"""Tests of the code for GPUs. They run on a real one (`make test-gpu`) or the simulated one (`make test-simulated`)."""
