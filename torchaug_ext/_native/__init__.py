"""Bindings of the native CPU library."""
