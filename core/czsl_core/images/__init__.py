"""Finding, decoding and preprocessing images, alike in training and on the device."""
