"""Files in and out. Every dataset reader gives the record of record.py."""
