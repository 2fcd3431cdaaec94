"""The largest inputs that are accepted. Each limit is checked before the work that it would make slow."""

MAX_PIXELS = 120_000_000  # in one image
MAX_IMAGE_SIDE = 65_535  # of a photo, as in JPEG
MAX_IMAGE_BYTES = 500_000_000
MAX_TEXT_BYTES = 200_000_000  # a CSV, a pair list, a settings file or a manifest
MAX_ROWS = 2_100_000  # lines of a CSV, which is room for every pair and word
MAX_NAMES = 10_000  # states, and likewise objects
MAX_NAME_LENGTH = 200  # characters
MAX_PAIRS = 2_000_000  # states times objects
MAX_IMAGE_SIZE = 2048  # the side of a model's input, in pixels
MAX_FRAME_SIDE = 8192  # of a frame that a GPU resizes, in pixels
MAX_THREADS = 1024
MAX_COUNT = 2**31 - 1  # of anything that a flag counts
MAX_FOLDS = 100
MAX_BATCH_SIZE = 1024  # images that are preprocessed and held at once
MAX_REQUEST_BYTES = 20_000_000  # of the body of a request to `serve`
MAX_REQUEST_BOXES = 256
MAX_WAITING_REQUESTS = 64
DEFAULT_COLLECT_MB = 500  # of the folder of unsure images
