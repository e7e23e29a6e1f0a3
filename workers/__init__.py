"""The model side: everything between a job and its events."""
