"""Decide, before any worker loads, where each runs and how much memory it takes."""
