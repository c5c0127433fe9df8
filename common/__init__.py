"""The run harness, the layer API and the data readers that every model shares."""
