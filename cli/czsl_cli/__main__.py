"""Runs the command as `python -m czsl_cli`, which is how torchrun starts it."""

from czsl_cli.main import main

main()
