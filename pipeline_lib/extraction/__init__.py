"""Encode the latents and embeddings that the store lacks."""
