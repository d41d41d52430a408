"""A trained model: embeddings, search and answers."""
