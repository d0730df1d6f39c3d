"""Readers that parse data files into raw tables, and raw tables into point-in-time streams."""
