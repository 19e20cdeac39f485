"""Model comparison, evaluation, distillation, explanation and plotting, built on the estimators."""
