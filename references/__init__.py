"""Programs that show the package in use."""
