"""The batching engine that runs inside a model worker."""
