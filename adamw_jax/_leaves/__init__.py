"""Trees by path, and ways to choose their leaves."""
