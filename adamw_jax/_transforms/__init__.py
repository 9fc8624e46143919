"""Layer 2: the transforms, as scalar work per step and one elementwise rule per leaf."""
