"""The structure of samples and batches: flattening, leaf roles, image formats and collation."""
