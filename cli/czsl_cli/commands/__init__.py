"""One module for each group of commands. They only parse, call and print."""
