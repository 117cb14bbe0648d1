"""Board games: the `Game` interface, built-in games, fixed opponents and matches."""
