"""Web pages and their templates, styles and scripts."""
