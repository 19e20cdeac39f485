"""Faithfulness of explanations by the deletion test, and their cost, on MR.

python benchmarks/explanations.py
"""

import argparse
from functools import partial

import numpy as np
from corpora import CORPORA
from timing import time_median

from sk_textcnn import Explanation, TextCNNClassifier, explain
from sk_textcnn.text.offsets import find_token_spans

N_TEXTS = 2000


def delete_phrases(
    model: TextCNNClassifier, explanation: Explanation, rng: np.random.Generator
) -> list[str]:
    """Return the text without its top phrase, and without a random span of as many tokens."""
    text, top_phrase = explanation.text, explanation.phrases[0]
    spans = find_token_spans(model.tokenizer_.encoder_, text)
    n_tokens = sum(top_phrase.start <= start < top_phrase.end for start, _ in spans)
    index = rng.integers(len(spans) - n_tokens + 1)
    random_span = spans[index][0], spans[index + n_tokens - 1][1]
    deleted_spans = [(top_phrase.start, top_phrase.end), random_span]
    return [f"{text[:start]} {text[end:]}" for start, end in deleted_spans]


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    corpus, rng = CORPORA["mr"](), np.random.default_rng(0)
    train, test = corpus.get_splits()[0]
    model = TextCNNClassifier(random_state=0).fit(corpus.texts[train], corpus.labels[train])
    texts = corpus.texts[rng.choice(test, N_TEXTS, replace=False)]

    probabilities = model.predict_proba(texts)
    predicted_entries = range(N_TEXTS), probabilities.argmax(axis=1)
    pairs = [delete_phrases(model, explanation, rng) for explanation in explain(model, texts)]
    top_drop, random_drop = (
        (probabilities - model.predict_proba(edited_texts))[predicted_entries].mean()
        for edited_texts in zip(*pairs, strict=True)
    )
    print(
        f"Probability drop: top phrase {top_drop:.3f}, random span {random_drop:.3f}, "
        f"{top_drop / random_drop:.1f}x"
    )

    explain_time = time_median(lambda: [item.phrases for item in explain(model, texts)], 7)
    predict_time = time_median(partial(model.predict, texts), 7)
    print(
        f"{N_TEXTS:,} texts: explain {explain_time:.3f} s, predict {predict_time:.3f} s, "
        f"{explain_time / predict_time:.1f}x"
    )


if __name__ == "__main__":
    main()
