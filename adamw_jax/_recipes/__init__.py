"""Layer 1: optimizers, schedules and tools, built from the transforms."""
