"""The Python API. Its keyword arguments are the config fields, which the commands take as flags."""
