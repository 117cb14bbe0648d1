"""Prioritised replay: storage, search targets, sampling and reanalysis."""
