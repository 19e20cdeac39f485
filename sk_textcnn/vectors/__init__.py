"""Sources of pretrained word vectors: files, Hugging Face models, gensim and mappings."""
