"""Speed and memory, measured beside llama-server. Run `make bench ARGS=--help`."""
