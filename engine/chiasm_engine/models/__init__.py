"""One folder a model family, holding only what differs. Families never import each other."""
