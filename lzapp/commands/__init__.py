"""The subcommands of `lzapp`. The command NAME runs the function `run_NAME`."""
