"""The public transforms. Each file holds one, with its factory, its formula and its state."""
