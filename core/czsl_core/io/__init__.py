"""Files on disk: checksums, atomic writes, versioned folders, tensors and text."""
