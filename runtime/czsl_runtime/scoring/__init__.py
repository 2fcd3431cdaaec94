"""From image embeddings to ranked pairs and their confidence, in numpy."""
