"""From a conversation to a prompt, and from tokens back to text. Imports no torch."""
