"""Each node answers two kinds of query about its images."""

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from query_app import task

app = ClientApp()


@app.query()
def summarize(message, context):
    ink, labels = task.partition(context.node_config)
    summary = {"rows": len(ink), "ink": float(ink.sum()), "labels": np.bincount(labels, minlength=10).tolist()}
    extent = {"low": float(ink.min()), "high": float(ink.max())}
    return Message(RecordDict({"summary": MetricRecord(summary), "extent": ConfigRecord(extent)}), reply_to=message)


@app.query("histogram")
def histogram(message, context):
    ink, _ = task.partition(context.node_config)
    counts, _ = np.histogram(ink, message.content["question"]["edges"])
    return Message(RecordDict({"histogram": MetricRecord({"counts": counts.tolist()})}), reply_to=message)
