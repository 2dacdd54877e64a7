"""Batch jobs: many requests from a file or a folder, with results that survive any crash."""
