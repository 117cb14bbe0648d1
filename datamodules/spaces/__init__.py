"""Observation and action spaces as plain data, and their conversion to tensors."""
