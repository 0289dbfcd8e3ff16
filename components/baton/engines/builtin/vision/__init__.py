"""Images in prompts: the vision tower, its cache, and embeddings on their way between engines."""
