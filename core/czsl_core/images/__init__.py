"""Finds, decodes and preprocesses images, in the same way in training and on the device."""
