"""A fitted model as NumPy arrays, which predicts and explains without torch or scikit-learn."""
