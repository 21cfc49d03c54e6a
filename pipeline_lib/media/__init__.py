"""Read videos and images as a player shows them, and write videos."""

from pipeline_lib.media.info import MediaError, MediaInfo
from pipeline_lib.media.read import probe, read_frames

__all__ = ["MediaError", "MediaInfo", "probe", "read_frames"]
