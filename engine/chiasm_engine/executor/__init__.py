"""Where step plans run."""
