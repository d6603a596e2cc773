"""Rendering of tables, charts, widgets and the HTML report."""
