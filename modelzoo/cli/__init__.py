"""The `modelzoo` command. Each module imports what is heavy only once its arguments are parsed."""
