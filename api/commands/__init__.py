"""One module per `parkade` command. Each has `run(arguments)`, which returns the exit status."""
