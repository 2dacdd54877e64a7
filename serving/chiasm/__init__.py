"""Serves vision-language models. Importing this package loads neither torch nor Ray."""
