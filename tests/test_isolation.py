"""A model neither changes nor depends on global state: seeds, threads and processes."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

import sk_textcnn
from sk_textcnn.inference.torch_backend import limit_threads

FIT = """
    from sk_textcnn import TextCNNClassifier, load_sample
    texts, labels = load_sample()
    model = TextCNNClassifier(max_epochs=2, random_state=0).fit(texts, labels)
"""


def test_result_does_not_depend_on_hash_seed(run_python):
    code = FIT + "    print(model.predict_proba(texts).tolist())"
    first, second = (json.loads(run_python(code, PYTHONHASHSEED=seed)) for seed in "12")
    assert_allclose(first, second, atol=1e-6)


def test_concurrent_fits_give_same_model(make_cnn, fitted, texts, labels):
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda model: model.fit(texts, labels), [make_cnn(), make_cnn()]))
    for model in models:
        assert_allclose(model.predict_proba(texts), fitted.predict_proba(texts), atol=1e-5)


def test_result_depends_on_seed_but_not_thread_count(make_cnn, fitted, texts, labels, monkeypatch):
    monkeypatch.setattr("sk_textcnn.utils.parallel.MIN_PARALLEL_COST", 1)

    def compute_difference(**params):
        probabilities = make_cnn(**params).fit(texts, labels).predict_proba(texts)
        return abs(probabilities - fitted.predict_proba(texts)).max()

    assert (
        max(compute_difference(n_jobs=1), compute_difference(n_jobs=5))
        < 1e-4
        < compute_difference(random_state=1)
    )


def test_nested_limit_restores_outer_thread_count():
    original = torch.get_num_threads()
    with limit_threads(7):
        with limit_threads(5):
            assert torch.get_num_threads() == 5
        assert torch.get_num_threads() == 7
    assert torch.get_num_threads() == original


def test_overlapping_limits_restore_default_for_new_threads():
    original, first, second = torch.get_num_threads(), limit_threads(7), limit_threads(5)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        other.submit(second.__exit__, None, None, None).result()
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == original


def test_global_state_is_unchanged(run_python):
    code = """
        import logging, pickle, random, warnings
        import numba, numpy, pandas, sklearn.svm, skorch, threadpoolctl, torch

        def get_state():
            return pickle.dumps((
                random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist(),
                torch.get_num_threads(), torch.is_grad_enabled(),
                sorted((p["filepath"], p["num_threads"]) for p in threadpoolctl.threadpool_info()),
                logging.root.level, len(logging.root.handlers), repr(warnings.filters),
            ))

        before = get_state()
        from sk_textcnn import TextCNNClassifier, compare, load_sample, make_baseline
        texts, labels = load_sample()
        for params in ({}, {"n_jobs": 1, "early_stopping": True}, {"engine": "torch"}):
            TextCNNClassifier(max_epochs=1, **params).fit(texts, labels).predict(texts * 9)
        compare(texts, labels, {kind: make_baseline(kind) for kind in ("lr", "svm", "nbsvm")})
        assert get_state() == before
    """
    assert run_python(code) == ""


def test_read_only_install_without_cache_directory(run_python, tmp_path):
    package = tmp_path / "sk_textcnn"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(sk_textcnn.__file__).parent, package, ignore=ignored)
    # A file at the directory's path also blocks root, unlike permissions.
    blocked = package / "kernels" / "__pycache__"
    blocked.touch()
    code = FIT + "    import sk_textcnn; print(sk_textcnn.__file__, len(model.predict(texts)))"
    directories = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "cache")
    )
    assert run_python(code, **directories).split() == [str(package / "__init__.py"), "320"]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_child_can_fit_and_predict(run_python):
    code = """
    import os, signal
    if (child := os.fork()) == 0:
        signal.alarm(60)
        model.fit(texts, labels).predict(texts * 9)
        os._exit(0)
    print(os.waitpid(child, 0)[1])
    """
    assert run_python(FIT + code, "-W", "ignore::DeprecationWarning") == "0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_fork_while_another_thread_predicts(run_python):
    code = """
    import os, signal, threading
    from sk_textcnn.kernels import prediction

    entered, forked, original = threading.Event(), threading.Event(), prediction.compute_logits

    def wait_for_fork(*arguments):
        prediction.compute_logits = original
        entered.set()
        forked.wait()
        original(*arguments)

    expected = model.set_params(engine="torch").predict(texts).tolist()
    prediction.compute_logits = wait_for_fork
    ids = model.tokenizer_.transform(texts)
    threading.Thread(target=model.set_params(engine="auto").predict, args=[ids]).start()
    entered.wait()
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(model.predict(texts).tolist() != expected)
    forked.set()
    print(os.waitpid(child, 0)[1])
    """
    assert run_python(FIT + code, "-W", "ignore::DeprecationWarning") == "0\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer signal")
def test_sigint_always_raises_keyboard_interrupt(run_python):
    code = """
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    long_texts = [" ".join(texts[start:]) for start in range(8)]
    ids = model.tokenizer_.transform(long_texts * 4)
    model.set_params(max_epochs=10**6, n_filters=16, embedding_dim=16, subwords=False)
    for delay in range(150):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02 + delay / 10**4)
            model.fit(ids, [0, 1] * 16)
        except KeyboardInterrupt:
            print(end=".")
    """
    assert run_python(FIT + code) == "." * 150


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "100000 100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu.max": "max 100000\n"}, False),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_cgroup_quota_limits_thread_count(run_python, tmp_path, files, is_limited):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    code = """
        import os, pathlib
        from sk_textcnn.utils import parallel
        parallel.CGROUP, os.process_cpu_count = pathlib.Path(), lambda: 64
        print(parallel.get_thread_count(None), parallel.get_thread_count(-1))
    """
    assert run_python(code, OMP_NUM_THREADS="").split() == ["1" if is_limited else "64"] * 2
