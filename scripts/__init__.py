"""The other commands: `crossview scenes`, or `python -m scripts.scenes`, and so on."""
