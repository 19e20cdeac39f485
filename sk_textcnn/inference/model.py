"""A fitted model, and the single code path for all predictions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from sk_textcnn.inference.backend import InferenceBackend, NumbaInference
from sk_textcnn.inference.labels import LabelEncoding
from sk_textcnn.inference.naive_bayes import Calibration, LogitCombiner, NaiveBayesModel
from sk_textcnn.inference.network import Network
from sk_textcnn.text.encoder import SLICE_TOKENS, TextEncoder, estimate_tokens
from sk_textcnn.text.scanner import get_text_lengths
from sk_textcnn.text.vocabulary import SubwordEncoder
from sk_textcnn.utils import get_field_values
from sk_textcnn.utils.parallel import map_slices
from sk_textcnn.utils.ragged import Ragged

CLASSES_PER_TOKEN = 32  # This many classes add as much to a text's cost as one token.
WARM_UP_TOKENS = 2**16

Block = list[str] | Ragged  # A batch of texts or of token id sequences.
LogitDecoder = Callable[[LabelEncoding, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Model:
    encoder: TextEncoder | None  # None if the ids came from another tokenizer.
    network: Network
    naive_bayes: NaiveBayesModel | None
    calibration: Calibration
    classes: LabelEncoding
    class_offsets: np.ndarray  # (n_classes,): the log class weights, added to the logits.

    __getstate__ = get_field_values

    def predict_blocks(
        self,
        blocks: Iterable[Block],
        decode_logits: LogitDecoder | None,
        n_jobs: int | None = None,
        device: Any = None,
    ) -> np.ndarray:
        """Return the decoded logits of each text, or its features if ``decode_logits`` is None.

        The torch backend runs if ``device`` is set or the pooling has no kernel.
        """
        backend: InferenceBackend
        encoder: Any = self.encoder  # Not None if the blocks are texts.
        if device is None and self.network.architecture.has_kernel:
            backend, slice_tokens = self.numba_backend, SLICE_TOKENS
        else:
            backend = torch_backend = self._get_torch_backend(device or "cpu", n_jobs)
            slice_tokens, n_jobs = torch_backend.slice_tokens, 1  # torch has its own threads.

        def predict_slice(block: Block, lengths: np.ndarray, start: int, stop: int) -> np.ndarray:
            if isinstance(block, Ragged):
                ids = block.slice_rows(start, stop)
            elif decode_logits and isinstance(backend, NumbaInference):
                logits = backend.score_texts(encoder, block[start:stop], lengths[start:stop])
                return decode_logits(self.classes, logits)
            else:
                ids = encoder.encode(block[start:stop], lengths[start:stop])
            if decode_logits is None:
                return backend.compute_features(ids)
            return decode_logits(self.classes, backend.compute_logits(ids))

        def predict_block(block: Block) -> list[np.ndarray]:
            lengths = block.lengths if isinstance(block, Ragged) else get_text_lengths(block)
            n_tokens = lengths if isinstance(block, Ragged) else estimate_tokens(lengths)
            backend.grow_cache(int(n_tokens.sum()), n_jobs)
            costs = n_tokens + 2 + len(self.classes) // CLASSES_PER_TOKEN
            return map_slices(partial(predict_slice, block, lengths), costs, slice_tokens, n_jobs)

        return _concatenate_blocks(map(predict_block, blocks))

    def predict_text(self, text: str, decode_logits: LogitDecoder) -> np.ndarray:
        """Predict one text without the overhead of a batch."""
        if not (self.encoder and self.network.architecture.has_kernel):
            return self.predict_blocks([[text]], decode_logits)
        return decode_logits(self.classes, self.numba_backend.score_text(self.encoder, text))

    def warm_up(self) -> None:
        """Load the kernels and fill the cache, so that the first prediction is not slower."""
        if self.network.architecture.has_kernel:
            self.numba_backend.grow_cache(WARM_UP_TOKENS, n_jobs=None)
            self.predict_blocks(
                [["a"] if self.encoder else Ragged.from_rows([[]])], LabelEncoding.predict
            )

    @property
    def subword_encoder(self) -> SubwordEncoder:
        return self.encoder.vocabulary.subword_encoder if self.encoder else SubwordEncoder()

    @cached_property
    def combiner(self) -> LogitCombiner:
        intercepts = self.class_offsets
        if self.naive_bayes:
            log_priors = self.naive_bayes.compute_log_priors(self.classes.multilabel)
            intercepts = intercepts + self.calibration.priors * log_priors
        return LogitCombiner(self.naive_bayes, self.calibration, intercepts.astype(np.float32))

    @cached_property
    def numba_backend(self) -> NumbaInference:
        return NumbaInference(self.network, self.combiner, self.subword_encoder)

    @cached_property
    def _torch_backends(self) -> dict[Any, Any]:
        return {}

    def _get_torch_backend(self, device: Any, n_jobs: int | None) -> Any:
        if (device, n_jobs) not in self._torch_backends:
            try:
                from sk_textcnn.inference.torch_backend import TorchInference
            except ImportError as error:
                raise ImportError(
                    f"This model has pooling={self.network.architecture.pooling!r}, and only "
                    "pooling='max' predicts without torch. Run: pip install torch"
                ) from error
            components = self.network, self.combiner, self.subword_encoder
            self._torch_backends[device, n_jobs] = TorchInference(*components, device, n_jobs)
        return self._torch_backends[device, n_jobs]


def _concatenate_blocks(blocks: Iterator[list[np.ndarray]]) -> np.ndarray:
    """Resize the result in place, since one final concatenation would double the peak memory."""
    first = next(blocks)
    result = np.require(first[0] if len(first) == 1 else np.concatenate(first), requirements="O")
    for slices in blocks:
        n_rows = len(result)
        result.resize((n_rows + sum(map(len, slices)), *result.shape[1:]), refcheck=False)
        np.concatenate(slices, out=result[n_rows:])
    return result
