"""The HTTP side: wire formats, access, metrics and the command line."""
