import os

import dask.dataframe
import joblib
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from sk_textcnn import Tokenizer

# Dask serves its health pages even with no dashboard, so they too get a free loopback port.
CLUSTER = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dask")
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2, local_directory=directory, scheduler_kwargs=scheduler, **CLUSTER
        ) as c,
        Client(c) as client,
    ):
        yield client


def test_a_grid_search_on_a_cluster_gives_the_serial_scores(
    client, make_cnn, texts, labels, vectors
):
    pipe = Pipeline([("tok", Tokenizer()), ("cnn", make_cnn())])
    scoring = {"loss": "neg_log_loss", "process": lambda *_: os.getpid()}
    search = GridSearchCV(
        pipe, {"tok__vectors": [None, vectors]}, scoring=scoring, cv=2, refit=False
    )
    serial = search.fit(texts, labels).cv_results_
    with joblib.parallel_config(backend="dask"):
        distributed = search.set_params(n_jobs=-1).fit(texts, labels).cv_results_
    assert_allclose(distributed["mean_test_loss"], serial["mean_test_loss"], atol=1e-5)
    assert set(distributed["split0_test_process"]) <= set(client.run(os.getpid).values())


def test_partitioned_frame_is_predicted_on_the_workers(client, fitted, texts):
    def label(part, model):
        return pd.Series(model.predict(part) if len(part) else [], part.index, dtype=object)

    column = dask.dataframe.from_pandas(pd.Series(texts), npartitions=3)
    predicted = column.map_partitions(label, dask.delayed(fitted), meta=("label", object))
    assert predicted.compute().tolist() == fitted.predict(texts).tolist()
