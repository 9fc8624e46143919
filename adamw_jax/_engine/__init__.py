"""Runs a chain of stages. It knows them only by what they declare."""
