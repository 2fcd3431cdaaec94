"""One module for each group of commands. They only parse, call the library and print.

A command's docstring is its --help text.
"""
