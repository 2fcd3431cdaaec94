"""Turns frames into objects: `locator.py` says where they are, and `counting.py` follows them through a video.

To read another detector's files, add its keys to `box_files.py`. In Python, any function can be the detector.
"""
