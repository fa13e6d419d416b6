"""The tracer, and the `Draw` interface through which transforms record operations."""
