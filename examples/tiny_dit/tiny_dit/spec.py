"""What Reelmill must know of the model without torch. Every stage imports this, so it imports little."""

from pipeline_lib.models import ScratchSpec


class TinyDiTSpec(ScratchSpec):
    """Its sizes, its VAE and its text encoder are those of `model.scratch`."""

    text_version = "1"  # Raise it when `PooledTextEncoder` gives other numbers. Other edits then keep the cache.

    @staticmethod
    def family_class() -> type:
        from tiny_dit.model import TinyDiTFamily

        return TinyDiTFamily

    def text_shapes(self) -> dict[str, tuple[int, int]]:
        return {"prompt_embeds": (self.text_length, self.text_dim), "pooled": (1, self.text_dim)}

    def flops(self, frames: int, height: int, width: int, frozen: bool = True) -> float:
        """A plain DiT's, and the cross-attention's."""
        tokens = self.tokens(frames, height, width)
        context = self.text_length + 1
        cross_attention = 4 * self.width * (self.width * (tokens + context) + tokens * context)
        return super().flops(frames, height, width, frozen) + 3 * self.layers * cross_attention
