"""Lower precision: fp16 and int8 for the encoder, and compression of the pair matrix."""
