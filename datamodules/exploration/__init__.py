"""Explorers, which may override the actions that search chose during data collection."""
