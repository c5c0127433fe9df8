"""What a model folder is built from, beside the layer API: `config`, `data` and `convert`. These names are promised."""
