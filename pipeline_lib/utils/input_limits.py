"""Bounds on users' files, all far above real use. Past one, a file is refused at once."""

IMAGE_PIXELS = 250_000_000  # Phones reach 200 million.
VIDEO_PIXELS = 140_000_000  # 16K
CAPTION_BYTES = 2**20
ROW_CHARACTERS = 2**24  # of a manifest
JSON_BYTES = 2**30  # It is read whole, which JSON Lines is not.
ROW_GROUP_BYTES = 2**31  # of files that are embedded in Parquet; a worker holds two groups
PARAMS_BYTES = 2**22
YAML_NODES = 20_000  # of params.yaml, with its aliases expanded
YAML_LEVELS = 32

PROBING_SECONDS = 120.0  # for any one file, plus time for its size at this rate:
SLOWEST_BYTES_PER_S = 1e6
DECODING_FACTOR = 5  # Decoding a window may take this many times as long.
SLOWEST_PIXELS_PER_S = 2e7  # For a pass over all frames, which gets this time as well.
