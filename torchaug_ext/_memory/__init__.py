"""Output allocation, and transfers between the host and a GPU."""
