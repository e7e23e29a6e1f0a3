"""Guesses at a sequence's next tokens, which a step checks along with the real one."""
