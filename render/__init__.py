"""The built-in dataset: a ray tracer, and the tabletop worlds that it draws. See dataset.py."""
