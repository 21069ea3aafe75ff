"""A file format in, batches of rows out: one module per format behind `protocol.py`."""
