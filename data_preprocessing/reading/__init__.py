"""Finding input files and reading records from them."""
