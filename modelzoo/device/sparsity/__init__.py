"""Unstructured weight sparsity, as an update transform. `modelzoo.common.sparsity` has the names for users."""
