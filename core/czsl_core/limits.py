"""The largest inputs that are accepted. Each is checked before the work that it would make slow."""

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 500_000_000
MAX_TEXT_BYTES = 200_000_000
MAX_NAMES = 10_000
MAX_NAME_LENGTH = 200
MAX_PAIRS = 2_000_000
MAX_IMAGE_SIZE = 2048
