"""Automatic captions, from a vision-language model here or on a server."""

__all__: list[str] = []
