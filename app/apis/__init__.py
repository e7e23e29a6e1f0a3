"""One thin adapter for each API, over the same Job and the same assembler."""
