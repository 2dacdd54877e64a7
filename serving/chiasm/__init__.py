"""Serves vision-language models."""
