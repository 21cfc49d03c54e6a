"""The content-addressed store of latents, embeddings and checkpoints."""

from pipeline_lib.store.store import Store

__all__ = ["Store"]
