"""Whole steps: applying an update, accumulating gradients, and taking them."""
