"""Processes and the queues between them."""
