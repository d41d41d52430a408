"""`--decoder pair`: a second stage that reranks by paths, with its features and its training."""
