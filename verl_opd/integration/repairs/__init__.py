"""Workarounds for verl's faults."""
