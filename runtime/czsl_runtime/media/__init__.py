"""Input from files, folders, videos and cameras, and annotated images."""
